"""`Trainer` and TRL's `SFTTrainer` with `attach`, against the same tool on the plain model."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from helpers import error
from hugging_face import allow_fsdp_on_the_cpu, as_torchrun_would, same_on_all_ranks
from moe_runtime import attach, load_model, parallelize
from ranks import run_ranks
from tiny_models import save_checkpoint
from training_runs import write_data

STEPS = 4
UPDATE_ERROR = 0.25  # FP8's rounding, and the tokens that it sends to another expert
LORA = {"r": 4, "lora_alpha": 32, "target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}


def examples(count, seed):
    """Of different lengths."""
    generator = torch.Generator().manual_seed(seed)
    return [{"input_ids": torch.randint(32, (24 + 5 * (i % 4),), generator=generator).tolist()} for i in range(count)]


def new_trainer(model, device, source, folder, tool="Trainer", lora=False, **changes):
    import datasets
    import peft
    import transformers
    import trl

    options = {
        "use_cpu": device.type == "cpu",
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-2,  # so that the update grows with the gradient, and shows a wrong factor
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_steps": 2,
        "report_to": "none",
        "disable_tqdm": True,
        "bf16": False,
    } | changes
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.eos_token
    train, held_out = (datasets.Dataset.from_list(examples(*each)) for each in ((32, 0), (7, 1)))
    data = {"train_dataset": train, "eval_dataset": held_out, "processing_class": tokenizer}
    config = peft.LoraConfig(**LORA) if lora else None
    torch.manual_seed(1)
    if tool == "SFTTrainer":
        return trl.SFTTrainer(model, trl.SFTConfig(str(folder), **options), peft_config=config, **data)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    model = peft.get_peft_model(model, config) if lora else model
    return transformers.Trainer(model, transformers.TrainingArguments(str(folder), **options), collator, **data)


def logged(trainer, field):
    return torch.tensor([float(entry[field]) for entry in trainer.state.log_history if field in entry])


def exported(source, folder, lora):
    """What plain transformers and PEFT make of a folder."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(source if lora else folder, output_loading_info=True)
    assert not any(report.values())
    return (PeftModel.from_pretrained(model, folder).merge_and_unload() if lora else model).state_dict()


def update_errors(source, ours, theirs, lora):
    """Of the experts' weights, and of the others."""
    start, got, want = exported(source, source, False), exported(source, ours, lora), exported(source, theirs, lora)
    parts = [[name for name in start if (".experts." in name) == wanted] for wanted in (True, False)]
    return [
        error(*(torch.cat([(end[n] - start[n]).flatten() for n in names]) for end in (got, want))) for names in parts
    ]


def _as_without_us(group, device, source, folder, tool, lora, size, options):
    from transformers import AutoModelForCausalLM

    if group:
        as_torchrun_would(group, device)
        allow_fsdp_on_the_cpu()
    own, wait = (dist.new_subgroups(size)[0], dist.barrier) if group else (None, lambda: None)

    def ours(name):
        model = load_model(source, own, device=device, trainable=not lora)
        trainer = new_trainer(model, device, source, folder / name, tool, lora, **options)
        return attach(trainer) if group and (not lora or "fsdp" in options) else trainer

    def run(trainer, **how):
        trainer.train(**how)
        trainer.save_model()
        wait()
        return trainer

    plain = AutoModelForCausalLM.from_pretrained(source)
    with_ddp = {name: value for name, value in options.items() if not name.startswith("fsdp")}
    theirs = run(new_trainer(plain, device, source, folder / "theirs", tool, lora, **with_ddp))
    want_held_out = theirs.evaluate()["eval_loss"]
    trainer = run(ours("ours"))
    assert trainer.accelerator.is_fsdp2 == ("fsdp" in options)
    assert (logged(theirs, "grad_norm") > 0.5).all()  # so clipping is at work
    torch.testing.assert_close(logged(trainer, "grad_norm"), logged(theirs, "grad_norm"), rtol=0.05, atol=0)
    torch.testing.assert_close(logged(trainer, "loss"), logged(theirs, "loss"), rtol=0.01, atol=0)
    assert not group or same_on_all_ranks(logged(trainer, "grad_norm").tolist())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(want_held_out, rel=0.01)
    assert max(update_errors(source, folder / "ours", folder / "theirs", lora)) < UPDATE_ERROR

    resumed = run(ours("resumed"), resume_from_checkpoint=str(folder / "ours" / "checkpoint-2"))
    assert logged(resumed, "loss").tolist() == logged(trainer, "loss").tolist()
    torch.testing.assert_close(*(exported(source, folder / name, lora) for name in ("resumed", "ours")), rtol=0, atol=0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("source"))


SHARDED = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
GATHERED = {"fsdp": True, "fsdp_config": {"version": 2}}
CASES = {
    "Trainer": (2, "Trainer", False, 2, {}),
    "SFTTrainer": (2, "SFTTrainer", False, 2, {}),
    "SFTTrainer with LoRA": (2, "SFTTrainer", True, 2, {}),
    "replicas": (4, "Trainer", False, 2, {"per_device_train_batch_size": 1}),
    "FSDP2": (2, "Trainer", False, 2, GATHERED),
    "FSDP2 with LoRA": (2, "Trainer", True, 2, GATHERED),
    "FSDP2 with LoRA and sharded checkpoints": (2, "Trainer", True, 2, SHARDED),
    "FSDP2 with replicas": (4, "Trainer", False, 2, {"per_device_train_batch_size": 1, **SHARDED}),
}


@pytest.mark.parametrize("case", CASES)
def test_ranks_train_save_resume_and_export_as_without_us(device, case, source, tmp_path):
    ranks, *others = CASES[case]
    run_ranks(_as_without_us, ranks, device, source, tmp_path, *others)


def test_one_rank_needs_no_further_line(device, source, tmp_path):
    _as_without_us(None, device, source, tmp_path, "Trainer", False, 1, {})


def _faults(group, device, source, folder):
    from transformers import AutoModelForCausalLM

    as_torchrun_would(group, device)

    def trainer(name, ranks=group, **options):
        model = AutoModelForCausalLM.from_pretrained(source)
        model = model if ranks == "plain" else parallelize(model, ranks, trainable=True, **options.pop("layer", {}))
        return new_trainer(model, device, source, folder / name, max_steps=2, **options)

    with pytest.raises(ValueError, match=r"call moe_runtime\.attach on it first"):
        trainer("without the line").train()

    trainer("theirs", "plain").train()
    wrong = attach(attach(trainer("wrong")))
    for name, parameter in wrong.model.named_parameters():
        if ".parallel." in name:  # a planted fault: the sum of the ranks' losses, in place of their mean
            parameter.register_hook(lambda gradient: gradient * 2)
    wrong.train()
    dist.barrier()
    checkpoint = folder / "wrong" / "checkpoint-2"
    assert update_errors(source, checkpoint, folder / "theirs" / "checkpoint-2", False)[0] > UPDATE_ERROR

    with pytest.raises(ValueError, match="different number of parameter groups"):
        trainer("every rank has all experts", None).train(resume_from_checkpoint=str(checkpoint))
    with pytest.raises(ValueError, match="saved with another placement"):
        attach(trainer("moved", layer={"placement": [[3, 4, 5], [0, 1, 2]]})).train(str(checkpoint))
    dist.barrier()
    if not group.rank():
        shutil.move(checkpoint / "experts-00001-of-00002.pt", folder)
    dist.barrier()
    with pytest.raises(Exception, match=r"has no experts-00001-of-00002\.pt"):
        attach(trainer("lost")).train(str(checkpoint))

    best = attach(trainer("best", eval_strategy="steps", eval_steps=1, save_steps=1, load_best_model_at_end=True,
                          metric_for_best_model="loss", greater_is_better=True))  # fmt: skip
    best.train()
    assert Path(best.state.best_model_checkpoint).name == "checkpoint-1"
    assert best.evaluate()["eval_loss"] == best.state.best_metric


def _generating(group, device, source, folder):
    import transformers

    as_torchrun_would(group, device)
    options = {"use_cpu": device.type == "cpu", "per_device_eval_batch_size": 1, "predict_with_generate": True}
    arguments = transformers.Seq2SeqTrainingArguments(str(folder), **options)
    prompts = [{"input_ids": list(range(1, length))} for length in (4, 9)]  # so the ranks take 7 steps and 2
    got, want = (
        attach(transformers.Seq2SeqTrainer(load_model(source, ranks, device=device, batch_invariant=True), arguments))
        .predict(prompts, max_length=10, do_sample=False)
        .predictions
        for ranks in (group, None)
    )
    assert got.shape[0] == 2 and got.tolist() == want.tolist()


def test_ranks_generate_predictions_of_different_lengths(device, source, tmp_path):
    run_ranks(_generating, 2, device, source, tmp_path)


def test_faults_raise_or_show_and_the_best_model_loads(device, source, tmp_path):
    run_ranks(_faults, 2, device, source, tmp_path)


LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc-per-node=2 --standalone --local-addr=127.0.0.1",
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_port=0",
}


@pytest.mark.parametrize("launcher", ["torchrun", pytest.param("accelerate", marks=pytest.mark.slow)])
def test_the_example_runs_under_each_launcher(launcher, source, tmp_path):
    example, data = Path(__file__).parents[2] / "examples/sft.py", write_data(tmp_path)
    options = "--model", source, "--data", data, "--output_dir", tmp_path, "--max_steps=2", "--use_cpu", "--bf16=False"
    settings = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    command = sys.executable, "-m", *LAUNCHERS[launcher].split(), example, *options, "--learning_rate=1e-2"
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    before, after = (exported(source, folder, False) for folder in (source, tmp_path))
    assert not any(torch.equal(before[name], after[name]) for name in before)


def test_attach_takes_only_the_two_tools():
    with pytest.raises(TypeError, match=r"tool has type Linear; it must be a transformers\.Trainer or an Accelerator"):
        attach(torch.nn.Linear(1, 1))
