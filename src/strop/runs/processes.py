import psutil


def is_alive(pid: int, started: float) -> bool:
    """Whether the process that had this number at that time still runs."""
    try:
        process = psutil.Process(pid)
        # A process that started later only has the same number.
        return process.create_time() <= started + 1 and process.status() != "zombie"
    except (OSError, ValueError, psutil.Error):
        return False
