import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_jobs.splits import assign_fold_splits, split_by_site, split_by_time
from tests.support.commands import get_error_message, read_json, read_output, read_stays_table, run_evaluate
from tests.support.exports import get_time, make_export, write_csvs


@st.composite
def generate_cohort(draw):
    """Generate cohorts in which some patients are readmitted, possibly to another site."""
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    size = draw(st.integers(200, 400))
    site_count = draw(st.integers(3, 30))
    return pd.DataFrame(
        {
            "patient_id": rng.integers(3 * size, size=size),
            "site": rng.permutation(np.arange(size) ** draw(st.sampled_from([1, 2])) % 97 % site_count).astype(str),
            "admitted_at": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(900, size=size), "D"),
        }
    )


def assert_no_patient_spans_splits(stays, split):
    assert split.groupby(stays.patient_id).nunique().max() == 1
    assert stays.patient_id[split.isna()].isin(stays.patient_id[split.notna()]).all()


@given(generate_cohort(), st.integers(0, 9))
def test_site_split_holds_out_entire_sites(stays, seed):
    split = split_by_site(stays, (), seed)
    assert_no_patient_spans_splits(stays, split)
    assert set(split.dropna()) == {"train", "val", "test"}
    assert (split == "test").equals(stays.site.isin(stays.site[split == "test"]))
    assert split.equals(split_by_site(stays[::-1], (), seed).sort_index())


@given(generate_cohort())
def test_temporal_split_orders_train_validation_and_test(stays):
    split = split_by_time(stays)
    assert_no_patient_spans_splits(stays, split)
    spans = stays.admitted_at.groupby(split).agg(["min", "max"])
    assert spans["max"].train < spans["min"].val <= spans["max"].val < spans["min"].test
    assert (split == "test").mean() == pytest.approx(0.15, abs=0.02)


@given(generate_cohort(), st.sampled_from(["patient", "site"]), st.integers(2, 3))
def test_each_stay_is_in_exactly_one_test_fold(stays, group_by, fold_count):
    splits = assign_fold_splits(stays, fold_count, group_by, 0)
    assert (sum(split == "test" for split in splits) == 1).all()
    for split in splits:
        assert_no_patient_spans_splits(stays, split)
        groups = stays.site if group_by == "site" else stays.patient_id
        assert not groups[split == "test"].isin(groups[split != "test"]).any()


def test_build_holds_out_test_sites_and_evaluate_reports_each(build, train, tmp_path, capsys):
    tables = make_export(90)
    raw = write_csvs(tmp_path / "raw", tables)
    assert "have no site" in get_error_message("build", "--input", raw, "--splits", "by-site")
    assert "too few distinct admission dates" in get_error_message("build", "--input", raw, "--splits", "by-time")
    tables["stays"]["site"] = np.repeat(["North", "South", "=West"], 30)
    tables["stays"].loc[0, "patient_id"] = 90
    tables["stays"].loc[0, ["admitted_at", "discharged_at"]] = get_time(-200), get_time(-100)
    write_csvs(raw, tables)
    assert "no stay has the site East" in get_error_message(
        "build", "--input", raw, "--splits", "by-site", "--test-sites", "East"
    )
    dataset = build(raw, "--splits", "by-site", "--test-sites", "South", "=West")
    assert read_stays_table(dataset).groupby("site").split.agg(set).tolist() == [{"test"}, {"train", "val"}, {"test"}]
    assert read_json(dataset / "manifest.json")["cohort"] == {"all stays": 90, "with a split": 89}
    result = run_evaluate(train(dataset) / "model", dataset, tmp_path / "out")["in-hospital-mortality"]
    assert {site: site_metrics["patients"] for site, site_metrics in result["subgroups"]["site"]["groups"].items()} == {
        "South": 30,
        "=West": 30,
    }
    assert "by site Patients AUROC" in read_output(capsys)
