"""Where downloads and prepared copies of data are kept. Nothing is ever written beside the user's data."""

from vivace.downloads import cache_folder

__all__ = ["cache_folder"]
