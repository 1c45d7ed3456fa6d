import pytest

from fastemb.compat import mxrec


@pytest.fixture
def toml_path(tmp_path):
    """A RecSDK configuration file, with which mxrec has been started afresh."""
    path = tmp_path / "mxrec.toml"
    path.write_text(
        '[mxrec]\nlog_level = "ERROR"\nuse_ranktable = false\n'
        "[mxrec.cm-node-info]\ncm_chief_device = 0\ncm_worker_size = 8\n"
    )
    mxrec.init(path)
    return path
