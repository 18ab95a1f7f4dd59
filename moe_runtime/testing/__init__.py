"""The conformance suite of a transport, and what it is built from."""
