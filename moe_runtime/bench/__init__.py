"""The measurements behind `moe-runtime bench`."""
