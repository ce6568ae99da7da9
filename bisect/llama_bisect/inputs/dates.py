"""Take the dates and times that a template writes out of a prompt."""

import re

_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
_WEEKDAY = r"(?:(?:Mon|Tue|Tues|Wed|Wednes|Thu|Thurs|Fri|Sat|Satur|Sun)(?:day)?,? +)?"
_DAY = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d{{4}}年\d\d?月\d\d?日"
    rf"|\d\d? {_MONTH},? \d{{4}}|{_MONTH} +\d\d?,? \d{{4}}"
)
_TIME = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M)?"
_MOMENT = re.compile(rf"(?<!\d)(?:{_WEEKDAY}(?:{_DAY})(?:(?:T|,? +|,? at ){_TIME})?|{_TIME})(?!\d)")


def without_dates(prompt: str, request: str) -> str:
    """Those that the request itself holds stay."""
    return _MOMENT.sub(lambda found: found[0] if found[0] in request else "[date]", prompt)
