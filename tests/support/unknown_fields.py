"""Fields that no task reads, for property tests."""

from hypothesis import strategies as st

from loadbay import BadRequest
from loadbay.models.tasks.fields import known_fields

NAMES = st.sampled_from(["normalize", "seed", "classification", "request_id", "user"]) | st.text(
    "xyzQ_", min_size=2
)
VALUES = st.sampled_from([False, True, 0, 3, 0.5, "a", [1], {"a": 1}])


def is_bookkeeping(name):
    try:
        known_fields({name: "a text"}, [])
    except BadRequest:
        return False
    return True
