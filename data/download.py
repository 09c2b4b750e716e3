"""Fetching a data set that is asked for by name."""

import hashlib
import shutil
import urllib.request
from http.client import HTTPException
from pathlib import Path

from vivace import files
from vivace.downloads import cache_folder
from vivace.errors import VivaceError, check


def download(url: str, md5: str) -> Path:
    """The file in the cache, fetched once and checked against its publisher's checksum."""
    path = cache_folder("downloads") / f"{md5}-{url.rpartition('/')[2]}"
    if path.exists():
        return path
    print(f"Downloading {url}", flush=True)
    with files.replacing(path) as draft, draft.open("wb+") as file:
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                shutil.copyfileobj(response, file)
        except (OSError, HTTPException) as error:
            raise VivaceError(
                f"Cannot fetch {url} ({error}). Download it yourself and give --data its path."
            ) from error
        file.seek(0)
        check(hashlib.file_digest(file, "md5").hexdigest() == md5, f"{url} arrived damaged. Run the command again.")
    return path
