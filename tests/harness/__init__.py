"""Starts real daemons and talks to them as a user would."""

import pytest

pytest.register_assert_rewrite("harness.api", "harness.box", "harness.cli", "harness.daemon", "harness.host")
