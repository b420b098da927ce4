import os
import sys

from toolkit.checks.inputs.ledger import InputLedger
from toolkit.checks.inputs.log import READ, OpenLog
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.data import DataHashes
from toolkit.record.provenance.places import Places, stamp_of


def calls_to_record(project, labels, files):
    """The number of functions that run while a set-up's reads are logged and entered."""
    config = {f"label{number}": f"name{number}" for number in range(labels)}
    reads = [(READ, str(path), stamp_of(path.stat())) for path in files]
    calls = [0]

    def count(frame, event, argument):
        calls[0] += 1

    with (project / ".log").open("w") as nowhere:
        sys.setprofile(count)
        try:
            log = OpenLog(Places.around(str(project), config.values(), []), str(project), *[nowhere.fileno()] * 3)
            for _, path, _ in reads:
                log.opened(path, os.O_RDONLY, os.getpid())
            data = DataHashes(RunFolder(project / "run"), config, project)
            InputLedger(data, [], sees_all=True).enter(reads, set(), set(), expects_no_more=False)
        finally:
            sys.setprofile(None)
    assert len(data.files) == len(files)
    return calls[0]


def test_the_cost_of_labels_and_files_grows_with_their_sum(tmp_path):
    files = [tmp_path / f"{number}.txt" for number in range(2000)]
    for path in files:
        path.write_text(path.name)
    apart = calls_to_record(tmp_path, 1000, []) + calls_to_record(tmp_path, 0, files)
    assert calls_to_record(tmp_path, 1000, files) < 1.1 * apart
