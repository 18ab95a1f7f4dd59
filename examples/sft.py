"""Fine-tuning with TRL: torchrun --nproc-per-node 2 examples/sft.py --model MODEL --data FILE --output_dir OUTPUT

FILE is JSON Lines with "text" or "messages". It takes all of SFTConfig's options, and --lora.
"""

from dataclasses import dataclass

import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, HfArgumentParser
from trl import SFTConfig, SFTTrainer

import moe_runtime


@dataclass
class Script:
    model: str
    data: str
    lora: bool = False


def main() -> None:
    script, config = HfArgumentParser((Script, SFTConfig)).parse_args_into_dataclasses()
    model = moe_runtime.load_model(script.model, dist.group.WORLD, device=config.device, trainable=not script.lora)
    lora = LoraConfig(
        target_modules=["q_proj", "v_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    )
    trainer = SFTTrainer(
        model if script.lora else model.float(),
        config,
        train_dataset=Dataset.from_json(script.data),
        processing_class=AutoTokenizer.from_pretrained(script.model),
        peft_config=lora if script.lora else None,
    )
    moe_runtime.attach(trainer)
    trainer.train(config.resume_from_checkpoint)
    trainer.save_model()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
