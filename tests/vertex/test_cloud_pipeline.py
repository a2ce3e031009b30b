"""Pipelines, the registry and endpoints: Google's clients, over gRPC, against the stand-in for Vertex AI."""

# ruff: noqa: F811 (the fixtures are imported)
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from sklearn.metrics import roc_auc_score

import vertex
from ctrforge import JobError, ModelError, SettingsError
from inference import Predictor
from tests.standins.bigquery import bigquery  # noqa: F401
from tests.standins.vertex_ai import vertex_ai  # noqa: F401
from tests.support import derived
from tests.support.helpers import ROOT
from tests.support.nightly import SMALL_MODEL, day_of_clicks
from tests.support.scored import shop, train_on  # noqa: F401
from tests.support.serving import wait_for
from vertex.deployment.endpoint import with_share
from vertex.deployment.sample_check import SampleCheck
from vertex.jobs.connection import Connection

pytestmark = pytest.mark.slow
IMAGE, SERVER = (f"us-docker.pkg.dev/my-project/ml/{name}" for name in ("portable", "server"))
ENDPOINT = "projects/my-project/locations/us-central1/endpoints/clicks"
TABLE = "bq://my-project.ads.clicks?columns=ad,price,click&where=day = '{date}' AND "
SPEC = {
    "preprocess": {
        "train": f"{TABLE}NOT held_out",
        "valid": f"{TABLE}held_out",
        "label": "click",
        "categorical": "ad",
    },
    "train": SMALL_MODEL,
    "evaluate": {"min_auc": 0.7, "max_auc_drop": 0.05},
    "machines": {"train": {"machine_type": "n2-standard-4"}},
    "deploy": {"endpoint": "clicks", "serving_image": SERVER, "flags": "--workers 1", "canary": 20},
    "time_zone": "Asia/Tokyo",
}


@pytest.fixture
def place(vertex_ai):
    return {"project": "my-project", "api_endpoint": vertex_ai.endpoint}


@pytest.fixture
def settings(place, bucket, tmp_path):
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(SPEC))
    job = {"image": IMAGE, "image_type": "portable", "poll_seconds": 0.05}
    return {**place, **job, "spec": tmp_path / "spec.yaml", "output": bucket / "clicks"}


def as_flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def check_scores(vertex_ai, model_dir):
    rows = day_of_clicks(3)[:30].astype({"ad": str}).to_dict("records")
    expected = pytest.approx(list(Predictor(model_dir).score(rows)), abs=1e-6)
    connection = Connection("us-central1", vertex_ai.endpoint)
    for _ in range(20):
        reply = connection.read("score", "Prediction.Predict", {"endpoint": ENDPOINT, "instances": rows})
        assert reply["predictions"] == expected


def test_three_days_from_a_table_to_an_endpoint(vertex_ai, bigquery, bucket, settings, place, cli):
    days = pd.concat([day_of_clicks(day, shuffled=day == 2) for day in (1, 2, 3)])
    bigquery.tables["my-project.ads.clicks"] = pa.Table.from_pandas(days, preserve_index=False)

    first = vertex.submit_pipeline(**settings, date="2026-05-01")
    assert (first["passed"], first["traffic"], "baseline_auc" in first) == (True, {"clicks@1": 100}, False)
    check_scores(vertex_ai, first_model := f"{first['run']}/training/model")

    second = cli("vertex", "pipeline", *as_flags(settings), "--date", "2026-05-02", "--json")
    stopped = json.loads(second.out)
    assert (second.code, stopped["state"], stopped["passed"]) == (3, "FAILED", False)
    held_out = day_of_clicks(2).query("held_out")
    expected = roc_auc_score(held_out.click, Predictor(first_model).score(held_out))
    assert stopped["baseline_auc"] == pytest.approx(expected, abs=1e-4)
    assert stopped["baseline_auc"] > 0.7 > stopped["auc"]
    assert b"--min_auc is 0.7" in bucket.read(stopped["report"].removeprefix(bucket / ""))
    check_scores(vertex_ai, first_model)

    settings["spec"].write_text(yaml.safe_dump(SPEC | {"warm_start": True, "keep_runs": 1}))
    third = vertex.submit_pipeline(**settings, date="2026-05-03")
    assert (third["live"], third["traffic"]) == ("clicks@2", {"clicks@1": 0, "clicks@2": 100})
    assert f"starting from {first_model}" in vertex_ai.log(vertex_ai.all("customJobs")[-2]["name"])
    assert vertex_ai.evaluations["2"]["metrics"]["auRoc"] == third["auc"]
    check_scores(vertex_ai, f"{third['run']}/training/model")
    assert {name.split("/")[0] for name in bucket.names("clicks/runs/") if "/data/" in name} == {
        third["run"].split("/")[-1]
    }

    back = cli("vertex", "rollback", *as_flags(place), "--endpoint", "clicks")
    assert "clicks@1 has 100% of the traffic, and is billed for 1 or more n2-standard-4" in back.err
    check_scores(vertex_ai, first_model)
    assert vertex_ai.splits == [{"1": 100}, {"1": 80, "2": 20}, {"2": 100}, {"1": 100}]
    (versions,) = vertex_ai.versions.values()
    assert [each["versionAliases"] for each in versions] == [["live"], ["default"]]
    assert len(vertex_ai.all("endpoints")[0]["deployedModels"]) == 1

    scoring = "--data=bq://my-project.ads.clicks", "--keep_columns=id", "--output=bq://my-project.ads.scores"
    job = {name: value for name, value in settings.items() if name != "spec"} | {"output": bucket / "scoring"}
    assert vertex.submit_predict(**job, flags=[*scoring, "--model_dir", first_model])["output"].endswith(
        "ads.scores"
    )
    scores = bigquery.tables["my-project.ads.scores"].to_pandas().set_index("id").score[days.id]
    assert scores.to_numpy() == pytest.approx(Predictor(first_model).score(days), abs=1e-6)


def test_runs_never_overlap_and_cancelling_one_cancels_its_job(vertex_ai, settings, place, cli):
    vertex_ai.holds_jobs = True
    running = vertex.submit_pipeline(**settings, wait=False)["job"]
    (job,) = wait_for(lambda: vertex_ai.all("customJobs"))
    with pytest.raises(SettingsError, match="is still running"):
        vertex.submit_pipeline(**settings)
    scheduled = vertex_ai.fire(vertex.submit_pipeline(**settings, schedule="0 3 * * *")["schedule"])
    with pytest.raises(JobError, match="may have one run at a time"):
        vertex.status(job=scheduled["name"], api_endpoint=vertex_ai.endpoint, wait=True, poll_seconds=0.05)
    # As the console does: only the step hears of it.
    vertex_ai.CancelPipelineJob({"name": running})
    wait_for(lambda: job["state"] == "JOB_STATE_CANCELLED")

    # A step that is killed outright can't cancel its job, so the command does.
    again = vertex.submit_pipeline(**settings, wait=False)["job"]
    (job,) = wait_for(lambda: vertex_ai.all("customJobs")[1:])
    real = vertex_ai.stop
    vertex_ai.stop = lambda name, number=9: real(name, 9)
    assert cli("vertex", "cancel", again, "--api_endpoint", vertex_ai.endpoint).code == 0
    wait_for(lambda: job["state"] == "JOB_STATE_CANCELLED")


def test_schedules_are_replaced_listed_paused_and_deleted(vertex_ai, settings, place, bucket, cli):
    vertex_ai.CreateSchedule(
        {"parent": "projects/42/locations/us-central1", "schedule": {"cron": "not ours"}}
    )
    for output, cron in (("a", "0 1 * * *"), ("b", "0 2 * * *"), ("a", "0 3 * * *")):
        name = vertex.submit_pipeline(**settings | {"output": bucket / output}, schedule=cron)["schedule"]
    listed = [
        (each["output"], each["cron"], each["state"])
        for each in vertex.schedules(**place, pause=name)["schedules"]
    ]
    assert listed == [
        (bucket / "b", "TZ=Asia/Tokyo 0 2 * * *", "ACTIVE"),
        (bucket / "a", "TZ=Asia/Tokyo 0 3 * * *", "PAUSED"),
    ]
    assert vertex_ai.resources[name]["maxConcurrentActiveRunCount"] == "1"
    assert (
        cli("vertex", "schedules", *as_flags(place), "--resume", name.split("/")[-1]).out.count("ACTIVE") == 2
    )
    assert len(vertex.schedules(**place, delete=name)["schedules"]) == 1
    with pytest.raises(SettingsError, match="ctrforge has no schedule"):
        vertex.schedules(**place, delete=vertex_ai.all("schedules")[0]["name"])


def test_a_deployment_that_scores_wrongly_gets_no_more_traffic(vertex_ai, place, bucket, shop):
    model_dir = bucket.put(shop / "model", "model")
    registering = {
        **place,
        "model_dir": model_dir,
        "model_id": "shop",
        "serving_image": SERVER,
        "flags": ["--workers=1"],
    }
    assert [vertex.register(**registering, aliases="tried")["model"] for _ in "12"] == ["shop@1", "shop@2"]
    assert (
        vertex_ai.evaluations["1"]["metrics"]["auRoc"] == json.loads(bucket.read("model/metrics.json"))["auc"]
    )
    vertex.deploy(**place, model="shop@1", endpoint="shop", sample=shop / "valid.csv")
    with pytest.raises(SettingsError, match="no other deployed version"):
        vertex.rollback(**place, endpoint="shop")

    vertex_ai.spoils_scores = True
    with pytest.raises(JobError, match="shop@2 fails its check: it gives a sample row"):
        vertex.deploy(**place, model="shop@tried", endpoint="shop")
    assert len(vertex_ai.all("endpoints")[0]["deployedModels"]) == 1
    vertex_ai.spoils_scores = False
    assert vertex.deploy(**place, model="shop", endpoint="shop", traffic=5)["traffic"] == {
        "shop@1": 95,
        "shop@2": 5,
    }
    assert vertex.rollback(**place, endpoint="shop", dry_run=True)["updateMask"] == "trafficSplit"
    assert vertex.rollback(**place, endpoint="shop", undeploy=False)["traffic"] == {
        "shop@1": 100,
        "shop@2": 0,
    }
    with pytest.raises(SettingsError, match="no other deployed version"):
        vertex.rollback(**place, endpoint="shop")

    vertex.deploy(**place, model="shop@2", endpoint="shop", traffic=5)
    vertex_ai.spoils_scores = True
    with pytest.raises(JobError, match="fails its check"):
        vertex.deploy(**place, model="shop@2", endpoint="shop")
    vertex_ai.spoils_scores = False
    vertex.deploy(**place, model="shop@2", endpoint="shop", traffic=60)
    with pytest.raises(SettingsError, match="shop@2 has 60%.*Name one of these as --model"):
        vertex.rollback(**place, endpoint="shop")
    assert vertex.rollback(**place, endpoint="shop", model="shop@1")["traffic"] == {"shop@2": 100}
    assert vertex.deploy(**place, model="shop@1", endpoint="shop", keep_previous=False)["traffic"] == {
        "shop@1": 100
    }
    shares = [split.get("2", 0) for split in vertex_ai.splits]
    assert shares == [0, 10, 0, 5, 0, 5, 10, 0, 10, 60, 100, 90, 0]

    bucket.write("model/manifest.json", bucket.read("model/manifest.json") + b"\n")
    with pytest.raises(ModelError, match="no longer holds the model that was registered"):
        vertex.deploy(**place, model="shop@1", endpoint="shop")


def test_made_up_rows_suit_every_operator_and_differ_in_their_scores(tmp_path):
    files = {"train": derived.log(300), "valid": derived.log(100, 1), "workflow": derived.every_operator()}
    scores = SampleCheck(train_on(tmp_path, files, dim=2, hidden=[3]) / "model", None)._expected
    assert np.isfinite(scores).all()
    assert len(np.unique(scores)) > 5


def test_a_split_always_adds_up():
    assert with_share({"a": 67, "b": 33, "c": 0}, "0", 10) == {"a": 61, "b": 29, "0": 10}
    assert with_share({"a": 100}, "a", 10) == with_share({}, "a", 10) == {"a": 100}


def test_a_dry_run_has_no_cached_step_stages_files_and_finds_mistakes(offline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = yaml.safe_load(
        (ROOT / "examples/pipeline.yaml").read_text().replace("logs/", "gs://bucket/logs/")
    )

    def dry_run(**changes):
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump(example | changes))
        cloud = {"project": "my-project", "image": IMAGE, "output": "gs://bucket/clicks"}
        return vertex.submit_pipeline(**cloud, spec="spec.yaml", dry_run=True)

    job = dry_run(tune={"study": str(ROOT / "examples/study.yaml")}, train={})
    tasks = job["pipelineSpec"]["root"]["dag"]["tasks"].values()
    assert {task["taskInfo"]["name"] for task in tasks} == {
        "start",
        "preprocess",
        "train",
        "evaluate",
        "register",
        "deploy",
    }
    assert not any(task.get("cachingOptions", {}).get("enableCache") for task in tasks)
    assert "pip install" not in json.dumps(job["pipelineSpec"])
    plan = json.loads(job["runtimeConfig"]["parameterValues"]["plan"])
    assert plan["spec"]["tune"]["study"].startswith("gs://bucket/clicks/staged/")
    for changes, message in [
        (
            {"preprocess": {"train": "a.csv", "valid": "b.csv", "label": "y"}},
            "in `preprocess`: --train is a.csv, which",
        ),
        ({"machines": {"train": {"machine_type": "n2-big"}}}, "in `train`: --machine_type"),
        ({"machines": {"trian": {}}}, "in `machines`"),
        ({"deploy": {"endpoint": "clicks"}}, "in `deploy`: --serving_image must be given"),
        ({"deploy": example["deploy"] | {"flags": "--port 1"}}, "leave --port out"),
        ({"deploy": example["deploy"] | {"canary": 110}}, "at most 100"),
    ]:
        with pytest.raises(SettingsError, match=message):
            dry_run(**changes)
