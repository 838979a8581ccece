"""Every operation, once. HTTP, the Python client and the command line all end here, with the caller's identity."""

from functools import cache
from typing import get_type_hints

from viking_ray.operations.administration import Administration
from viking_ray.operations.files import Files
from viking_ray.operations.imports import Imports
from viking_ray.operations.observing import Observing
from viking_ray.operations.packs import Packs
from viking_ray.operations.privacy import PrivacyConfigs
from viking_ray.operations.sessions import Sessions
from viking_ray.operations.skills import Skills
from viking_ray.requests import Request


class Engine(Administration, Files, Imports, Observing, Packs, PrivacyConfigs, Sessions, Skills):
    """The searches and relations come with Skills, and System with Observing, which build on them."""


@cache
def request_type(operation: str) -> type[Request]:
    return get_type_hints(getattr(Engine, operation))["request"]
