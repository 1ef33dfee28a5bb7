"""What a terminal shows by default, and the schemas of what scripts read."""

import json

import jsonschema
import pytest

import kprof_trace as kp
from kprof_trace.report.schema import RESULTS
from tests.support import ROOT, assert_follows_its_schema, kprof, public


@pytest.mark.parametrize("command", RESULTS)
def test_the_published_schemas_are_those_of_the_rows(command):
    schema = json.loads(kprof("schema", command).stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    assert json.loads((ROOT / "docs" / "schemas" / f"{command}.json").read_text()) == schema


@pytest.mark.parametrize("name", ["real/param/dlrm_8rank", "real/kineto/resnet50_2021_06.json.gz"])
def test_explain_fits_one_screen_and_names_every_finding(name):
    trace = kp.load(public(name))
    brief, whole = kp.explain(trace), str(kp.explain(trace, details=True))
    assert len(str(brief).splitlines()) <= 40 < len(whole.splitlines())
    assert "Critical path" in whole and "Critical path" not in str(brief) and "routine" not in str(brief)
    for found in brief.to_dict()["findings"]:
        page, _, anchor = found["manual"].partition("#")
        assert found["title"] in str(brief) and found["manual"] in whole
        assert f"\n## {anchor}\n" in (ROOT / page).read_text()
    assert_follows_its_schema("explain", brief.to_dict())
