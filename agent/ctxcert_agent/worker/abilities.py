"""What this agent can carry out."""

from ctxcert import abilities

ABILITIES = abilities.UNSTATED
