"""A power cut after any file operation, and the proof that the check would miss no sync."""

import ast
import re
from functools import cache, partial
from itertools import count, product, takewhile

import pytest

from gpuckpt import CheckpointError
from tests.faults import runs, trainers
from tests.faults.checkpoints import AfterDeathBeforeCommit, BesideAUser, GivenUp
from tests.faults.powercut import SOURCE, Recording, lay_out
from tests.faults.stories import MAIN, OTHERS, TWISTED, sample, staged

STORIES = [*MAIN, *OTHERS, *TWISTED, *runs.LOCAL, *trainers.STORIES]
# Some syncs matter only to the save after the cut. These stories go on from every cut, and show those.
THOROUGH = [*MAIN, GivenUp("in-place"), BesideAUser("rename", 1), AfterDeathBeforeCommit("in-place")]
THOROUGH += runs.LOCAL[:1]
_STAGING = re.compile(r"(?:^|/)(?:\.gpuckpt-\w{16}-\w{16}(?:\.trash)?|(gpuckpt-\w{16}))/")
_SYNC = re.compile(r"\b(f(data)?sync|(os|system)\.sync|sync_(file|folder)|write_synced)\b")
_STORES_SYNC = re.compile(rf"{_SYNC.pattern}|(\b|_)sync\w*$")
_recordings = {}


def recording_of(story, top):
    if story not in _recordings:
        with staged(story, top):
            recording = Recording(top)
            with recording.watching():
                story.act(top, recording.promise)
        _recordings[story] = recording
    return _recordings[story]


def outline(image):
    """Without what is inside a staging directory, which nothing reads and a sweep deletes whole."""
    roots = b"".join(e.data for e in image if e.name.endswith(("zarr.json", ".record")) and e.data)

    def matters(entry):
        staged = _STAGING.search(entry.name)
        return not staged or (staged[1] and staged[1].encode() in roots)

    return tuple(filter(matters, image))


def visible(image):
    return tuple(entry for entry in image if "/.gpuckpt-" not in f"/{entry.name}")


def distinct(cuts):
    """Of the cuts that differ at all, those that a reader can tell apart, and those that a writer can."""
    read, written = {}, {}
    for promised, image in dict.fromkeys(cuts):
        shape = outline(image)
        read.setdefault((promised, visible(shape)), (promised, image))
        written.setdefault((promised, shape), (promised, image))
    return list(read.values()), list(written.values())


@pytest.mark.parametrize("story", STORIES, ids=str)
def test_a_power_cut_at_any_moment_keeps_what_was_promised_and_the_next_save_clears_up(top, story):
    read, written = distinct(recording_of(story, top).cuts())
    points = count() if story in THOROUGH else sample(story, 37, 5)
    chosen = list(takewhile(lambda point: point < len(written), points))
    with staged(story, top):
        for promised, image in read:
            lay_out(image, top)
            story.check(top, promised)
        for turn, (promised, image) in enumerate(written[point] for point in chosen):
            lay_out(image, top)
            story.recover(top, promised, turn)
    assert len(written) > 5


def syncs_in_the_source():
    """Each use of a call that syncs, and in the store, of any function that is named for syncing."""
    for file in sorted(SOURCE.rglob("*.py")):
        name, text = str(file.relative_to(SOURCE)), file.read_text()
        pattern = _STORES_SYNC if file.parent.name == "_store" else _SYNC
        for node in ast.walk(ast.parse(text if "sync" in text else "")):
            for used in [node.func, *node.args] if isinstance(node, ast.Call) else ():
                if isinstance(used, ast.Name | ast.Attribute) and pattern.search(ast.unparse(used)):
                    yield name, node.lineno


def breaks(story, top, step, cuts):
    with staged(story, top):
        for promised, image in cuts:
            lay_out(image, top)
            try:
                step(top, promised)
            except (AssertionError, CheckpointError, FileNotFoundError, UserWarning, pytest.fail.Exception):
                return True
    return False


@pytest.mark.parametrize("line", sorted(set(syncs_in_the_source())), ids=lambda line: "{}:{}".format(*line))
def test_taking_out_any_one_sync_breaks_a_promise(top, line):
    """A new sync that fails here is needless, or needs a story in which it matters.

    Only the cuts that the test above always tries count, so that it fails if the sync is really deleted.
    """
    exposed = cache(lambda story: distinct(recording_of(story, top).cuts(without=line)))
    # A little of each story at a time, since few of them need any one sync.
    for share, story in product(range(16), STORIES):
        if line in recording_of(story, top).callers():
            read, written = (cuts[::-1][share::16] for cuts in exposed(story))
            if breaks(story, top, story.check, read):
                return
            if story in THOROUGH and breaks(story, top, partial(story.recover, turn=0), written):
                return
    pytest.fail("no story goes wrong without this sync")
