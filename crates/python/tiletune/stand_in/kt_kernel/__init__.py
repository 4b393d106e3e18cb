"""What SGLang imports from kt-kernel. `python -m tiletune.kt` prints the folder to put first on `PYTHONPATH`."""

from tiletune.kt import KTMoEWrapper

__all__ = ["KTMoEWrapper"]
