"""Importing this makes the checkout `paged_quant`, whatever its folder's name and whatever is installed."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

_spec: Any = importlib.util.spec_from_file_location("paged_quant", Path(__file__).parents[1] / "__init__.py")
sys.modules["paged_quant"] = importlib.util.module_from_spec(_spec)
