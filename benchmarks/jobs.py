"""Long experiments as jobs, which several processes share and a later process resumes."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nflkit.utils.io import write_atomically


def collect_job_results(
    run_job: Callable[..., Any], jobs: Iterable[tuple], output_directory: Path
) -> dict[tuple, Any]:
    """Call `run_job(*job)` for the `jobs` that no other process has locked, then wait for the others."""
    output_directory.mkdir(parents=True, exist_ok=True)
    files = {job: output_directory / f"{' '.join(map(str, job))}.json" for job in jobs}
    for blocking in (False, True):
        for job, file in files.items():
            try:
                with FileLock(file.with_suffix(".lock")).acquire(blocking=blocking):
                    if not file.exists():
                        result = json.dumps(run_job(*job))
                        with write_atomically(file) as temporary_file:
                            temporary_file.write_text(result)
            except Timeout:
                continue
    return {job: json.loads(file.read_text()) for job, file in files.items()}
