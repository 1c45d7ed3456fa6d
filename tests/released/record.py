"""Write digests.json and pickles/ with the released code, commit ff631ac. Never use newer code.

From a checkout of that commit, with this folder copied to its tests/released:

    python -m tests.released.record
"""

import json
import pickle
import sys
from pathlib import Path

import fastemb
from tests.released.objects import PICKLED
from tests.released.runs import RUNS, digests_of

FOLDER = Path(__file__).parent


def main():
    if hasattr(fastemb, "combine_keys"):
        sys.exit(f"{fastemb.__file__} is newer than the release, so it cannot be the reference")
    digests = {"runs": {name: digests_of(run()) for name, run in RUNS.items()}, "pickles": {}}
    for name, (make, probe) in PICKLED.items():
        stored = pickle.dumps(make(), protocol=4)
        (FOLDER / "pickles" / f"{name}.pickle").write_bytes(stored)
        digests["pickles"][name] = digests_of(probe(pickle.loads(stored)))
    (FOLDER / "digests.json").write_text(json.dumps(digests, indent=1) + "\n")


if __name__ == "__main__":
    main()
