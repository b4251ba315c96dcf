"""Makes overlapped saves of host tensors act as they do on a full GPU that is as slow as can be.

Such a save reads its optimizers' tensors at the last moment: at a fence, at any optimizer's step, or when
training waits for it. If they have changed by then, it fails.
"""

import os
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import gpuckpt
from gpuckpt._write.writer import Writer


@dataclass
class Save:
    name: str
    overlapped: bool
    beside_forward: bool = False  # whether a forward pass ran before it had read its tensors
    torn: bool = False
    copies: list = field(default_factory=list, repr=False)
    has_read: threading.Event = field(default_factory=threading.Event, repr=False)


def _copies(optimizers):
    tensors = [own for it in optimizers for group in it.param_groups for own in group["params"]]
    tensors += [own for it in optimizers for state in it.state.values() for own in state.values()]
    shards = [getattr(own, "_local_tensor", own) for own in tensors]
    return [(own, own.detach().clone()) for own in shards]


@contextmanager
def full_gpu():
    """Yields a list, which gets a `Save` for each `save_async`."""
    from torch.nn.modules.module import register_module_forward_pre_hook
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    saves, reading = [], []
    save_async, result = gpuckpt.Saver.save_async, Future.result

    def start(saver, path, state, *, overlap=False, progress=None, **options):
        saves.append(save := Save(os.path.basename(path), bool(overlap)))

        def before_commit(done, total):
            if done == total and overlap:
                assert save.has_read.wait(60)
                if save.torn:
                    raise Writer.torn_error(mock.MagicMock(), [])
            if progress:
                progress(done, total)

        if overlap:
            save.copies = _copies(overlap)
            reading.append(save)
        return save_async(saver, path, state, overlap=overlap, progress=before_commit, **options)

    def read(*_):
        if reading and threading.current_thread() is threading.main_thread():
            while reading:
                save = reading.pop()
                save.torn = not all(own.equal(copy) for own, copy in save.copies)
                save.has_read.set()
            # So that the trainer hears of a failure at the same step in every run.
            for thread in threading.enumerate():
                if thread.name == "gpuckpt-trainer":
                    thread.join()

    def forward(module, _):
        for save in reading:
            save.beside_forward |= module.training

    with (
        mock.patch.object(gpuckpt.Saver, "save_async", start),
        mock.patch.object(gpuckpt.PendingSave, "fence", read),
        mock.patch.object(Future, "result", lambda *args: (read(), result(*args))[1]),
        register_optimizer_step_pre_hook(read),
        register_module_forward_pre_hook(forward),
    ):
        yield saves


def names(saves, flag):
    return [save.name for save in saves if getattr(save, flag)]
