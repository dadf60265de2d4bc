import json

import numpy as np
import pytest

from lowtide.cli.app import main
from lowtide.dispatcher.router.message import Example
from lowtide.dispatcher.router.triage import training
from lowtide.dispatcher.router.triage.evaluation import Evaluation
from lowtide.dispatcher.router.triage.noise import NoiseFilter
from lowtide.dispatcher.router.triage.rules import Rules
from lowtide.dispatcher.router.triage.settings import TriageSettings
from tests.dispatcher.router.conftest import CHAT

REPORTS = [
    "收到 500 报错",
    "+1, it crashes for me too: open settings and press save",
    "打不开",
    "keeps spinning",
    "thanks, but it is still broken",
    "I thought it works now, but it crashes",
    "崩溃的问题解决了吗",
    "还没修好，又闪退了",
    "TypeError in the cart",
    "ＡＰＩ　ＤＯＥＳＮ’Ｔ ＷＯＲＫ",
]
NOISE = [
    "",
    "k",
    "OK!!",
    "thanks a lot 🙏",
    "+1",
    "好的好的，收到",
    "哈哈哈哈",
    "👍🏽",
    ":+1::tada:",
    "[赞]",
]
THINGS = ["发票", "订单", "头像", "报表", "合同", "密码", "地址", "账单"]
LABELLED = [(f"{thing}导出来是空的", True) for thing in THINGS] + [
    (f"中午聊聊{thing}的事", False) for thing in THINGS
]


def parts(**settings):
    given = TriageSettings.model_validate(settings)
    return NoiseFilter(given), Rules(given.rules)


@pytest.fixture
def lowtide(tmp_path, monkeypatch, capsys):
    """Runs `lowtide triage` in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(["triage", *map(str, arguments)])
        printed = capsys.readouterr()
        assert ended.value.code == status, printed
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return run


def write(path, rows):
    path.write_text("".join(json.dumps({"text": t, "label": v}) + "\n" for t, v in rows))
    return path


@pytest.mark.parametrize("text", REPORTS)
def test_a_real_report_passes_both_levels(text):
    noise, rules = parts()
    assert noise.why_noise(text) is None
    assert rules.score(text).value >= 0.5


def test_level_one_drops_only_what_is_all_noise():
    noise, _ = parts()
    assert [text for text in [*NOISE, "@ada thanks"] if not noise.why_noise(text)] == []
    doubtful = [
        "卡",
        "不行",
        "no good",
        "502",
        "ok, now what",
        "[崩溃]",
        "@小王打不开",
        "안 돼",
        "не ок",
    ]
    assert [text for text in doubtful if noise.why_noise(text)] == []


def test_the_rules_weigh_signs_for_and_against():
    _, rules = parts()
    for text in (
        "the crash is already fixed",
        "崩溃已经解决了",
        "this app sucks",
        "a blog on logos",
    ):
        assert rules.score(text).value < 0.5
    ranked = ["wtf, export fails", "export fails", "export fails in 2.3.1, log attached"]
    assert sorted(ranked, key=lambda text: rules.score(text).value) == ranked
    assert rules.score("export fails", credibility=-1).value < 0.5


def test_every_list_and_weight_can_be_changed():
    noise, rules = parts(
        min_length=6,
        acknowledgements={"add": "merci beaucoup", "remove": ["Me too"]},
        rules={"trouble": {"add": ["kaputt"], "defaults": False}, "venting": {"weight": 3}},
    )
    assert [noise.why_noise(text) for text in ("merci beaucoup", "me too, me too", "abc")] == [
        "a bare acknowledgement",
        None,
        "too short",
    ]
    passing = [t for t in ("Kaputt!", "a crash", "it sucks") if rules.score(t).value >= 0.5]
    assert passing == ["Kaputt!", "it sucks"]


def test_what_level_one_drops_counts_as_missed():
    labels, scores = [True, True, True, True, False, False], [0.9, 0.6, 0.3, None, 0.7, None]
    evaluation = Evaluation([Example("", label) for label in labels], scores)
    figures = evaluation.at(0.6)
    assert (figures.precision, figures.recall, figures.f1) == (2 / 3, 2 / 4, 4 / 7)
    assert evaluation.for_recall(0.75).threshold == 0.3
    assert evaluation.for_recall(0.8) is None


def test_training_changes_the_scorer_that_eval_and_try_use(lowtide, tmp_path):
    file = write(tmp_path / "rows.jsonl", LABELLED)
    before = lowtide("eval", file, "--json")
    assert (before["scorer"], before["recall"]) == ("rules", 0)
    assert before["missed_phrases"] == {"导出来是空的": 8}
    assert "Common in missed messages: 导出来是空的 (8)" in lowtide("eval", file)

    assert "Trained on 16 messages" in lowtide("train", file)
    assert json.loads((tmp_path / ".lowtide/triage-model.json").read_text())["format"] == 1
    assert lowtide("eval", file, "--json")["f1"] == 1
    assert "trained on 16 of these" in lowtide("eval", file)
    assert lowtide("try", "名单导出来是空的").startswith("accepted by the model")
    assert lowtide("try", "中午聊聊名单").startswith("rejected by the model")
    assert lowtide("try", "名单导出来是空的", "--scorer", "rules").startswith(
        "rejected by the rules"
    )
    assert lowtide("try", "好的", "--json")["verdict"] == "dropped"


def test_the_stored_model_scores_as_the_fitted_one_does():
    examples = [Example(*row) for row in LABELLED]
    model, _ = training.train(examples)
    _, matrix = training._vectorize(examples, 1)
    weights, bias = training._fit(matrix, np.array([example.label for example in examples]))
    expected = 1 / (1 + np.exp(-(matrix @ weights + bias)))
    assert [model.score(e.text).value for e in examples] == pytest.approx(expected, abs=1e-3)


def test_a_named_encoding_is_used_or_refused(lowtide, tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\n打不開 崩潰,true\n好的,否\n", encoding="big5")
    assert lowtide("eval", "rows.csv", "--encoding", "big5", "--json")["messages"] == 2
    for command in ("eval", "train"):
        assert "is not an encoding" in lowtide(command, "rows.csv", "--encoding", "big6", status=2)


def test_a_spreadsheets_file_just_works(lowtide, tmp_path):
    text = (
        'Labelled in May\r\n\r\nText;Label\r\n"打不开;\r\n真的";是\r\n'
        "lunch?;FALSE\r\n502;1,0\r\n;no\r\n"
    )
    (tmp_path / "rows.csv").write_bytes(text.encode("gb18030"))
    figures = lowtide("eval", "rows.csv", "--json")
    assert (figures["messages"], figures["precision"], figures["recall"]) == (4, 1, 0.5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("text,label\nx,true\ny,bug\n", "row 3: the label 'bug'"),
        ("text,label\nx,\n", "row 2: there is no `label`"),
        ("text,label\n", "has no messages"),
        ("text,label\nx,true\ny,true\n", "2 true and 0 false"),
    ],
)
def test_a_bad_file_is_explained_and_leaves_no_model(lowtide, tmp_path, text, cause):
    (tmp_path / "rows.csv").write_text(text)
    assert cause in lowtide("train", "rows.csv", status=2)
    assert not (tmp_path / ".lowtide").exists()


def test_a_verdict_is_listed_overruled_and_exported(office, server, lowtide, monkeypatch):
    monkeypatch.setenv("LOWTIDE_REDIS_URL", server.url)
    office.configure(CHAT)
    message_id = office.say("[red]the logo\x1b[2J is odd")
    office.dispatch()
    listed = lowtide("list", "--verdict", "rejected")
    assert "ada: [red]the logo is odd" in listed and "threshold 0.5" in listed
    assert lowtide("list", "--verdict", "accepted", "--json") == []
    assert "will start its job" in lowtide("overrule", message_id, "--as", "accepted")
    assert json.loads(lowtide("export")) == {"text": "[red]the logo\x1b[2J is odd", "label": True}
    assert "no message 'x'" in lowtide("overrule", "x", "--as", "rejected", status=1)
