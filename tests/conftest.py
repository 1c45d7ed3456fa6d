import os

import pytest




def pytest_collection_modifyitems(items):
    if os.environ.get("FASTEMB_SLOW") != "1":
        for item in items:
            if "slow" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="slow; set FASTEMB_SLOW=1 to run it"))
