from pathlib import Path

from loadbay.config.document import Document
from loadbay.config.timeouts import Timeouts
from loadbay.frontends.torchserve.deployment import derive_timeouts
from loadbay.host.properties import parse_properties

SNAPSHOT = r"""
# default_response_timeout=1\
default_response_timeout : 5
model_snapshot={\n  "models"\: {"zoo"\: {"1.0"\: {\
    "responseTimeout"\: 30}}}}
"""


def test_a_snapshot_outranks_the_config_file_for_its_own_archives():
    properties = parse_properties(SNAPSHOT)
    config = Document(Path("model-config.yaml"), {"responseTimeout": 9, "startupTimeout": 9})
    assert derive_timeouts(properties, config, "zoo", "1.0") == Timeouts(30, 120)
    assert derive_timeouts(properties, config, "zoo", "2.0") == Timeouts(9, 9)
    assert derive_timeouts(properties, Document(Path("absent")), "other", "1.0") == Timeouts(5, 120)
