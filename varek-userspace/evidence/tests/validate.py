"""Validates exports, one document a line: validate.py cyclonedx|ocsf FILE."""

import json
import sys
from functools import cache
from pathlib import Path
from typing import Any

# The newest schema that ocsf-json-schema carries, and what the next version adds to it.
OCSF_CHECKED = "1.8.0"
OCSF_NEWER_FIELDS = ("ai_agent", "delegation")


def validate_cyclonedx(documents: list[str]) -> str:
    from cyclonedx.schema import SchemaVersion
    from cyclonedx.validation.json import JsonStrictValidator

    validator = JsonStrictValidator(SchemaVersion.V1_6)
    for document in documents:
        if error := validator.validate_str(document):
            sys.exit(str(error))
    return "CycloneDX 1.6"


def validate_ocsf(documents: list[str]) -> str:
    from jsonschema import Draft202012Validator
    from ocsf_json_schema import (  # type: ignore[import-untyped]
        OcsfJsonSchemaEmbedded,
        get_ocsf_schema,
    )

    schema = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=OCSF_CHECKED))

    @cache
    def validator(class_uid: int, profiles: tuple[str, ...]) -> Any:
        name = schema.lookup_class_name_from_uid(class_uid)
        return Draft202012Validator(schema.get_class_schema(name, list(profiles)))

    for document in documents:
        event = json.loads(document)
        for field in OCSF_NEWER_FIELDS:
            event.pop(field, None)
        validator(event["class_uid"], tuple(event["metadata"]["profiles"])).validate(
            event
        )
    return f"OCSF {OCSF_CHECKED}, without {' and '.join(OCSF_NEWER_FIELDS)}"


if __name__ == "__main__":
    lines = Path(sys.argv[2]).read_text(encoding="utf-8").splitlines()
    validate = {"cyclonedx": validate_cyclonedx, "ocsf": validate_ocsf}[sys.argv[1]]
    print(f"{len(lines)} documents are valid {validate(lines)}")
