"""Drives the copies of a save's windows from one GPU to the host, without the GIL.

Each function returns the status of the first CUDA call that failed, or 0.
"""

from . import jobs as j
from .calls import call, get, put, stack_words
from .memory import shared
from .stages import push
from .table import THREADS

# A second copy waits behind the one that runs, so the link is never idle. More would delay training's own.
_COPIES_AHEAD = 2


@shared
def _transfer(job: int, number: int) -> int:
    return get(job, j.TRANSFERS) + 8 * j.TRANSFER_WORDS * number


@shared
def _launch(job: int, kernel: int, transfer: int, fifth: int, sixth: int) -> int:
    """Both kernels take the table, its index, the first block and the addresses, and then their own."""
    values = stack_words()
    put(values, 0, get(job, j.TABLE))
    put(values, 1, get(job, j.INDEX))
    put(values, 2, get(transfer, j.FIRST_BLOCK))
    put(values, 3, get(job, j.ADDRESSES))
    put(values, 4, fifth)
    put(values, 5, sixth)
    for k in range(6):
        put(values, 8 + k, values + 8 * k)
    blocks, stream = get(transfer, j.BLOCKS), get(job, j.PACK_STREAM)
    return call(
        get(job, j.LAUNCH), (get(job, kernel), blocks, 1, 1, THREADS, 1, 1, 0, stream, values + 64, 0)
    )


@shared
def _queue_packs(job: int, stop: int) -> int:
    # A slot of the ring is free once the copy of the window before has been seen to end.
    room = max(get(job, j.RING_START), get(job, j.COPIES_DONE)) + get(job, j.RING_SLOTS)
    for number in range(get(job, j.PACKS_QUEUED), min(stop, room)):
        transfer = _transfer(job, number)
        status = _launch(job, j.PACK_KERNEL, transfer, 0, 0)
        if not status and get(transfer, j.CHECKED):
            status = _launch(job, j.FINGERPRINT_KERNEL, transfer, get(job, j.SUMS), 1)
        if not status:
            status = call(get(job, j.RECORD), (get(transfer, j.PACKED_EVENT), get(job, j.PACK_STREAM)))
        if status:
            return status
        put(job, j.PACKS_QUEUED, number + 1)
    return 0


@shared
def _queue_copies(job: int, stop: int) -> int:
    for number in range(get(job, j.COPIES_QUEUED), min(stop, get(job, j.PACKS_QUEUED))):
        # Two streams take turns, each waiting for the other. So the copy engine finds the stream that it
        # serves blocked after every copy, and can turn to one of training's.
        transfer, stream = _transfer(job, number), get(job, j.EVEN_STREAM + (number & 1))
        status = call(get(job, j.STREAM_WAIT), (stream, get(transfer, j.PACKED_EVENT), 0))
        if not status and number:
            status = call(
                get(job, j.STREAM_WAIT), (stream, get(_transfer(job, number - 1), j.COPIED_EVENT), 0)
            )
        if not status:
            host, device = get(transfer, j.HOST_ADDRESS), get(transfer, j.DEVICE_ADDRESS)
            status = call(get(job, j.DOWNLOAD), (host, device, get(transfer, j.BYTES), stream))
        if not status:
            status = call(get(job, j.RECORD), (get(transfer, j.COPIED_EVENT), stream))
        if status:
            return status
        put(job, j.COPIES_QUEUED, number + 1)
    return 0


def queue_transfers(job: int, packs: int, copies: int) -> int:
    """Queue the packs before number `packs` that the ring has room for, and the copies before `copies`."""
    status = _queue_packs(job, packs)
    return status if status else _queue_copies(job, copies)


def drain(job: int, packs: int, buffers: int, stop: int) -> int:
    """Hand the transfers before `stop` to the save as each arrives, and keep the link busy meanwhile.

    Those before `buffers` have a host address. No pack from number `packs` on is queued.
    """
    save = get(job, j.SAVE)
    while True:
        done = get(job, j.COPIES_DONE)
        status = _queue_packs(job, packs)
        if status or done >= stop or (get(save, j.STOPPED) and not get(save, j.RELAYED)):
            return status
        status = _queue_copies(job, min(done + _COPIES_AHEAD, buffers))
        if not status:
            status = call(get(job, j.SYNCHRONIZE), (get(_transfer(job, done), j.COPIED_EVENT),))
        if status:
            return status
        put(job, j.COPIES_DONE, done + 1)
        push(save, j.FILLED, get(_transfer(job, done), j.WINDOW))
