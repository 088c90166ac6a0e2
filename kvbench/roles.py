"""The roles by name, for real workers and simulated ones. Nothing lower may import both roles' packages."""

from decode_worker import DecodeRole, ThroughputRole
from kvworker.role import Role
from prefill_worker import PrefillRole

ROLES: dict[str, Role] = {role.name: role for role in (PrefillRole(), DecodeRole(), ThroughputRole())}
