"""Real engines on CPU ranks. Each rank is a fork of this process, so the libraries are imported once."""

import faulthandler
import functools
import gc
import hashlib
import importlib
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from accelerate import DistributedType, PartialState

from tests import kit
from trainguard import Report, TrainGuard, TrainGuardError
from trainguard.hf.shards import local_shard
from trainguard.runtime.watcher import all_watchers

# A run takes a few seconds. After a few hangs the fault is a general one, and the other tests fail without waiting.
_SECONDS, _MAX_HANGS = 90, 2
# For so long a rank that has ended keeps its connections open.
_LINGER_SECONDS = 10
_LAZY_IMPORTS = "bitsandbytes deepspeed peft torch.distributed.fsdp torch.distributed.checkpoint.state_dict"
_hangs = []


def zero(stage, precision="bf16", **options):
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000},
    }
    if stage == 3:
        # The default threshold keeps all of a tiny model whole. This one keeps its norms, as in a large model.
        defaults = {"stage3_param_persistence_threshold": 20, "stage3_gather_16bit_weights_on_model_save": True}
        options = defaults | options
    config["zero_optimization"].update(options)
    return {"deepspeed": config, "use_cpu": False, "optim": "adamw_torch", precision: True}


def fsdp(version, **options):
    return {"fsdp": True, "fsdp_config": {"version": version, "sync_module_states": False, **options}}


ENGINES = {"DDP": {}, "ZeRO-2": zero(2), "ZeRO-3": zero(3), "FSDP1": fsdp(1), "FSDP2": fsdp(2)}


@dataclass
class Outcome:
    """What one rank saw. `extra` is for a test's own measurements."""

    report: Report
    stop: TrainGuardError | None = None
    crash: str = ""
    step: int = 0
    extra: object = None

    @property
    def codes(self):
        return kit.codes(self.report.findings)

    @property
    def skipped(self):
        return {entry.code: entry.reason for entry in self.report.skipped}

    def text(self, code):
        return "\n".join(str(finding) for finding in self.report.findings if finding.code == code)


def train(make, measure=None, resume=None, **options):
    """Train what `make(guard)` returns. `measure(trainer)` is called afterward."""
    guard, stop, crash = TrainGuard(quiet=True, **options), None, ""
    trainer = make(guard)
    try:
        trainer.train(resume_from_checkpoint=resume)
    except TrainGuardError as error:
        stop = error
    except Exception as error:
        traceback.print_exc()
        crash = f"{type(error).__name__}: {error}"
    return Outcome(guard.report, stop, crash, trainer.state.global_step, measure and measure(trainer))


def fingerprint(trainer):
    """A hash of this rank's weights, and the logged losses and gradient norms."""
    values = torch.cat([local_shard(weight).detach().float().flatten() for weight in trainer.model.parameters()])
    logs = [(entry.get("loss"), entry.get("grad_norm")) for entry in trainer.state.log_history]
    return hashlib.sha256(values.numpy().tobytes()).hexdigest(), logs


def on_ranks(play, engine=None, *, size=2, nodes=1, timeout=60):
    """What `play()` returns on each rank. There `kit.arguments` adds the engine's settings.

    Each rank works in a folder of its own, in which "out" is its node's. `timeout` is that of the default group.
    """
    if len(_hangs) >= _MAX_HANGS:
        pytest.fail("earlier runs have hung")
    _import_everything()
    folder = Path(tempfile.mkdtemp(dir=".")).resolve()
    children = []
    for rank in range(size):
        if (child := os.fork()) == 0:
            try:
                _join(folder, rank, size, nodes, timeout)
                _use_engine(engine or {})
                _play(play, folder, rank, size)
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stderr.flush()
                os._exit(0)
        children.append(child)
    has_hung = signal.SIGALRM in [-os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    if has_hung:
        _hangs.append(folder)
    logs = "\n".join(f"rank {rank}:\n{(folder / f'{rank}.log').read_text()[-5000:]}" for rank in range(size))
    print(logs)
    results = [folder / f"{rank}.result" for rank in range(size)]
    if has_hung or not all(path.exists() for path in results):
        pytest.fail("a rank has hung" if has_hung else "a rank has died")
    return [pickle.loads(path.read_bytes()) for path in results]


@functools.cache
def _import_everything():
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", TRITON_CACHE_DIR=kit.tokenizer_folder())
    for name in _LAZY_IMPORTS.split():
        importlib.import_module(name)
    all_watchers()
    # Whatever else a first run loads. Accelerate's state must not be inherited from it.
    with tempfile.TemporaryDirectory() as folder:
        kit.trainer(TrainGuard(quiet=True), max_steps=1, output_dir=folder).train()
    gc.freeze()


def _join(folder, rank, size, nodes, timeout):
    log = (folder / f"{rank}.log").open("w", buffering=1)
    sys.stdout = sys.stderr = log
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, log, chain=True)
    signal.alarm(_SECONDS)
    node, local_rank = divmod(rank, size // nodes)
    (folder / f"node-{node}").mkdir(exist_ok=True)
    (folder / str(rank)).mkdir()
    os.chdir(folder / str(rank))
    Path("out").symlink_to(folder / f"node-{node}")
    if size > 1:
        places = {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size // nodes}
        os.environ.update(
            {name: str(value) for name, value in places.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
        )
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))


def _play(play, folder, rank, size):
    try:
        (folder / f"{rank}.result").write_bytes(pickle.dumps(play()))
    finally:
        (folder / f"{rank}.done").touch()
    deadline = time.monotonic() + _LINGER_SECONDS
    while len(list(folder.glob("*.done"))) < size and time.monotonic() < deadline:
        time.sleep(0.01)


def _use_engine(engine):
    """The libraries expect a GPU for these engines, though none of them needs one."""
    plain_arguments = kit.arguments

    def arguments(*args, **settings):
        made = plain_arguments(*args, **{**pickle.loads(pickle.dumps(engine)), **settings})
        if dist.is_initialized():
            rank, local_rank = dist.get_rank(), int(os.environ["LOCAL_RANK"])
            place = {"num_processes": dist.get_world_size(), "process_index": rank, "local_process_index": local_rank}
            PartialState._shared_state.update(place)
        if "fsdp" in engine:
            PartialState._shared_state.update(distributed_type=DistributedType.MULTI_GPU, device=torch.device("cpu"))
        return made

    kit.arguments = arguments
    # Else only rank 0 writes the checkpoint that a scenario loads, and save_on_each_node writes no model.
    hf.PreTrainedModel.should_save_on_this_rank = lambda _, is_main_process: is_main_process
    if "deepspeed" in engine:
        hf.training_args.is_torch_bf16_gpu_available = lambda: True
        type(sys.modules["deepspeed"].get_accelerator()).is_fp16_supported = lambda _: True
        backend = sys.modules["deepspeed.comm.torch"]
        backend.build_shm_op = lambda: None  # it needs a compiler
        # DeepSpeed connects copies of the default group, which now and then hangs.
        new_group = backend.TorchBackend.new_group
        backend.TorchBackend.new_group = lambda self, ranks, **options: (
            dist.group.WORLD if len(ranks) == dist.get_world_size() else new_group(self, ranks, **options)
        )
    if "fsdp" in engine:
        # Accelerate would shard BERT's embeddings twice.
        hf.BertModel._no_split_modules = ["BertLayer"]
        # FSDP1 frees the gathered weights once it has moved them to the CPU, even if they were there already.
        dist.fsdp.StateDictConfig.offload_to_cpu = property(lambda _: False, lambda *_: None)


def in_four_bits(tok, **overrides):
    """A base that bitsandbytes has quantized, under an adapter."""
    from peft import get_peft_model

    torch.manual_seed(0)
    hf.LlamaForCausalLM(kit.llama_config(tok, hidden_size=64, intermediate_size=64, **overrides)).save_pretrained(
        "base"
    )
    tok.save_pretrained("base")
    bits = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = hf.LlamaForCausalLM.from_pretrained("base", quantization_config=bits, device_map={"": "cpu"})
    return get_peft_model(base, kit.lora())
