"""The options that a queue can have."""

from typing import Literal

Overflow = Literal["drop-head", "reject-publish", "reject-publish-dlx"]
RetryType = Literal["disabled", "all", "failed", "returned"]
