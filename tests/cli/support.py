"""Running commands as a user would."""

import subprocess


def call(*command, **options):
    """What the command printed. It must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
