"""What a column's name says of its values, where they cannot say it themselves.

Patient 8222157, discharge type 18 and 59 lab tests are all whole numbers.
"""

import re

_WHO = r"patient|pat|pt|u?subj(?:ect)?|person|participant|respondent|member|customer|user|employee"
_WHAT = r"encounter|admission|case|record|account|hospital|nhs|policy|serial|phone"
_COUNTER = r"id|key|nbr|nr|no|num|number"

PERSON = re.compile(
    rf"(?:.* )?(?:(?:{_WHO}) ?(?:{_COUNTER}|code)|mrn|ssn)|id (?:{_WHO})"
    r"|p?id|patient|subject|participant"
)
"""Says whose row it is."""
SERIAL = re.compile(
    rf"(?:.* )?(?:id|key|nbr|nr|phone|(?:{_WHAT}) ?(?:{_COUNTER}))|.+ no|id .+|{PERSON.pattern}"
)
"""Many values identify someone or something, and a few are codes."""
MAYBE_SERIAL = re.compile(r"(?:.* )?(?:index|no|number)")
"""An identifier only if hardly a value repeats: a body mass index does."""
CODE = re.compile(r"(?!.* (?:by|per|in|of) )(?:.* )?(?:(?:post|zip)?code|type|zip)(?: \d+)?")
"""Whole numbers are codes, however many."""
DIAGNOSIS = re.compile(
    r"(?:(?:primary|secondary|principal|main) )?(?:icd|diag|diagnosis|dx|drg|cpt)(?: code| \d+)*"
)
"""Even numbers with decimals are codes."""
CLASS = re.compile(r"(?:.* )?(?:class|label|category)")
BIRTH = re.compile(r".*(?:birth|\bdob\b|\bborn\b|geb|naiss|nac|nasc).*")
DEADLINE = re.compile(r".*\b(?:due|expir|matur).*")


def says(pattern: re.Pattern[str], name: str) -> bool:
    """Whether the name's words fit, be it written `PatientID`, `patient_id` or `Patient Id.`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return bool(pattern.fullmatch(" ".join(re.findall(r"[^\W\d_]+|\d+", spaced)).lower()))
