"""The codes in which the device says how a row ended."""

import enum


class Finish(enum.IntEnum):
    """Why a row ended. The codes from `BAD_SETTINGS` on are errors."""

    RUNNING = 0
    STOP_TOKEN = 1
    STOP_STRING = 2
    LENGTH = 3
    BAD_SETTINGS = 4
    BAD_LOGITS = 5
    BAD_PROMPT = 6
