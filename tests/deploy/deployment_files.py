"""Parsers for the compose file and the Dockerfile."""

import json
import re
import shlex

from tests.processes import REPOSITORY_ROOT, require_program, run_command


def load_compose_config():
    compose_file = REPOSITORY_ROOT / "deploy/compose.yaml"
    return json.loads(run_command(require_program("docker-compose"), "--file", compose_file, "config", "--format=json"))


def parse_dockerfile_stages():
    """Return a list of (instruction, argument) pairs for each stage of the Dockerfile."""
    text = re.sub(r"^#.*\n|\\\n", "", (REPOSITORY_ROOT / "Dockerfile").read_text(), flags=re.M)
    return [re.findall(r"^([A-Z]+) (.*)", stage, re.M) for stage in re.split(r"^FROM .*", text, flags=re.M)[1:]]


def get_stage_variables(stage):
    pairs = (pair for name, argument in stage if name in ("ARG", "ENV") for pair in shlex.split(argument))
    return dict(pair.split("=", 1) for pair in pairs)


IMAGE_ENVIRONMENT = get_stage_variables(parse_dockerfile_stages()[-1])
