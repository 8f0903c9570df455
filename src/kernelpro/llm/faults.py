"""What an SDK's exception means. Both SDKs name and shape theirs alike."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import httpx2

from kernelpro.llm.messages import Cause, Fault

# Local servers have no code for these, and some send them with status 500, so the wording has to be read.
OVERFLOW = re.compile(r"context[ _-](length|size|window|limit)|prompt is too long|too many tokens", re.IGNORECASE)
OUT_OF_CREDIT = re.compile(r"spend_limit|insufficient_quota|credit balance|billing_(error|hard_limit)|API usage limits")
CONTEXT_TOKENS = re.compile(r"maximum context length is (\d+) tokens")  # vLLM
NO_TOOLS = re.compile(r"support tools|tool choice requires|tools param requires")  # Ollama, vLLM and llama.cpp
CAUSES: dict[int, Cause] = {
    400: "bad-request",
    401: "denied",
    402: "out-of-credit",
    403: "denied",
    404: "not-found",
    405: "not-found",
    413: "overflow",
    422: "bad-request",
}


@contextmanager
def as_faults(sdk: ModuleType) -> Iterator[None]:
    try:
        yield
    except sdk.APIConnectionError as error:
        raise Fault("unreachable", f"no connection ({error.__cause__ or error})") from None
    except sdk.APIError as error:
        status = getattr(error, "status_code", 200)  # 200: the error came inside the stream
        said = f"HTTP {status}: {_explanation(error.body) or error.message}"
        raise Fault(cause_of(status, str(error.body)), said) from None
    except httpx2.HTTPError as error:
        raise Fault("unavailable", f"the stream broke off ({error})") from None
    except (ValueError, LookupError, TypeError, AttributeError, AssertionError, RuntimeError) as error:
        # The SDKs do not validate what a server sends, so a wrong shape surfaces as any of these.
        raise Fault("unavailable", f"the answer is not in the API's format ({type(error).__name__}: {error})") from None


def cause_of(status: int, body: str) -> Cause:
    if OUT_OF_CREDIT.search(body):
        return "out-of-credit"
    return "overflow" if status != 429 and OVERFLOW.search(body) else CAUSES.get(status, "unavailable")


def _explanation(body: object) -> str:
    if isinstance(body, dict):
        return _explanation(body.get("error") or body.get("message"))
    return " ".join(str(body or "").split())
