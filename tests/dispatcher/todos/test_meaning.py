"""What a line means, in the spellings of Obsidian's plugins, Logseq and plain prose."""

from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.dispatcher.settings import TodoSettings
from lowtide.dispatcher.todos.decide import decide
from lowtide.dispatcher.todos.sources.blocks import roles_of
from lowtide.dispatcher.todos.sources.checklist import Checklist, Note

NOW = datetime(2027, 1, 4, 12, tzinfo=UTC)
RUN = TodoSettings(handler="agent", run=True)


def tasks_in(text):
    return Checklist(text, UTC).tasks


def task(words):
    return tasks_in(f"- [ ] {words}\n")[0]


def decision(words, now=NOW):
    return decide(task(words), None, now, RUN)


@pytest.mark.parametrize(
    ("mark", "when"),
    [
        *[
            (mark, "2099-03-04")
            for mark in (
                *("@{2099-03-04}", "@[[2099-03-04]]", "@[2099-03-04](days/2099-03-04.md)"),
                *("@2099-03-04", "(@2099-03-04)", "⏰ 2099-03-04", "deadline: 2099-03-04"),
                *("[  due:: 2099-03-04  ]", "[duedate:: 2099-03-04]", "t:2099-03-04"),
                *("@defer(2099-03-04)", "提醒：2099年3月4日", "[due:: [[2099-03-04]]]"),
                *("\n  SCHEDULED: <2099-03-04 Wed>", "\n  DEADLINE: <2099-03-04 三>"),
                *("\n  due:: [[Mar 4th, 2099]]", "\n📅 2099-03-04", "\n  - ⏰ 2099-03-04"),
            )
        ],
        *[
            (mark, "2099-03-04 09:30")
            for mark in (
                *("⏰ 2099-03-04 09:30", "(@2099-03-04 09:30)", "(@[[2099-03-04]] 09:30)"),
                *("([[@2099-03-04]] 09:30)", "@{2099-03-04} @@{09:30}", "📅 2099-03-04 ⏰ 9:30"),
                *("@@{9:30 am} @[[2099-03-04]]", "[reminder:: 2099-03-04T09:30]"),
                *("\n  SCHEDULED: <2099-03-04 Wed 9:30>", "⏰ 2099-03-04 09:30 📅 2026-01-01"),
            )
        ],
    ],
)
def test_other_tools_dates_are_read(mark, when):
    read = task(f"pay rent {mark}")
    assert (read.title, str(read.start or read.due)) == ("pay rent", when)
    assert decision(f"pay rent {mark}").action == "leave"
    assert decision(f"pay rent {mark}", datetime(2099, 3, 4, 9, 30, tzinfo=UTC)).action == "enqueue"


@pytest.mark.parametrize(
    "words",
    [
        *(
            "明天早上9点 整理周报",
            "下周一发邮件",
            "3月4日交报告",
            "两小时后重启",
            "下午三点开会",
            "每天备份",
        ),
        *(
            "周五前提交",
            "今晚跑测试",
            "2099年3月4日续费",
            "Mail it tomorrow",
            "Mail it next Monday",
        ),
        *(
            "Mail it on Friday",
            "Mail it on Fri",
            "Mail it at 9pm",
            "Mail it at 9",
            "Mail it tonight",
        ),
        *("Mail it in 2 hours", "Mail it on March 4", "Mail it on the 4th of March", "Mail by 3/4"),
        *("09:00 - 10:00 Standup", "Renew 2099-03-04", "Renew on 4 March 2099", "Renew 03/04/2099"),
        *(
            "Renew [[2099-03-04]]",
            "Renew [when:: 2099-03-04]",
            "Renew 2027-01-04 18:00",
            "a #tomorrow",
            "Mail it later\xa0today",
        ),
        *("Back up every day", "Back up weekly", "a rec:1w", "a @repeat(daily)", "a @waiting"),
        *("a depends on: ok1", "a after:ok1", "a ⛔", "a @{tomorrow}", "a @@{09:30}", "a ⏰ 09:30"),
        *("a (@2099-13-04)", "a @{2027-01-01 or so}", "Call at 9pm 📅 2027-01-04"),
        *("a\n  scheduled: next Monday", "a\n  tomorrow at 9", "a\nto Ann on Friday"),
        *("a\n\n  - when: Friday", "a\n  and b 📅 2099-03-04", "a\n  and b 📅 soon"),
        *("a 📅 2026-01-01\n  due:2099-03-04", "a\n  SCHEDULED: <2026-01-01 Thu .+1d>"),
        *("a 🔁 every day", "a 🔁 Mondays 📅 2026-01-01", "a 🔁 every day at 9 📅 2026-01-01"),
        *("a 🔁 every day until 2026-02-01 📅 2026-01-01", "a 🔁 every 0 days 📅 2026-01-01"),
        *("a 🔁 every February on the 30th 📅 2026-01-01", "a 🔁 every day 除了周末 📅 2026-01-01"),
        "a 🔁 every month on the 1st and 3rd Friday 📅 2026-01-01",
        *("Bill 12/31", "Bill 31/12", "Bill in January", "Bill in Q3", "Bill end of month"),
        *("Bill after Christmas", "Bill by March", "Bill <% tp.date.now() %>", "Bill {{date}}"),
        *("31号交房租", "元旦后发邮件", "下個禮拜三 寄信", "过两天再发", "兩小時後重啟"),
    ],
)
def test_what_may_mean_not_now_is_held(words):
    assert decision(words).verdict == "held"


@pytest.mark.parametrize(
    "words",
    [
        *("Summarise the 2026-03-04 meeting", "Prepare the 2099-03-04 meeting", "Notes 2026-03-04"),
        *("Summarise the meeting on 2026-03-04 at 14:30", "Draft tomorrow's agenda", "整理周报"),
        *("Summarise last Friday", "Summarise the March 4 meeting", "Write the daily report"),
        *("Open report-2099-03-04.md", "Open https://example.com/2099/03/04/", "Mail it today"),
        *("Explain `at 9pm`", 'Translate "see you tomorrow"', "Read John 3:16", "Crop to 16:9"),
        *(
            "Look at 3 files",
            "Use 3/4 of the data",
            "Mail ann@example.com and @bob",
            "Fix bug 1234",
        ),
        *(
            "整理上周五的会议纪要",
            "写明天的议程",
            "给出3点建议",
            "总结2026年3月4日会议",
            "看一下周报",
        ),
        *(
            "Slides for tomorrow 📅 2027-01-04",
            "Call at 9am due:2027-01-04 09:00",
            "Bump to 3.11.4",
        ),
        *(
            "a\n\n  The party is on Friday.",
            "a\n  ```\n  due: never #manual\n  ```",
            "Use std::id::x",
        ),
        *("Deadline: write the guide", "Remind Ann to pay", "a #manually", "a `#manual`"),
        *("Explain the end of month", "Fix the end of month report", "Run it 24/7", "Fix {{name}}"),
        *("2号线的客流分析", "列出超过三天未回复的邮件", "总结春节后的销量", "a\n  tags:: manuals"),
    ],
)
def test_a_date_that_is_the_subject_holds_nothing(words):
    assert decision(words).action == "enqueue"


def test_a_full_date_in_prose_holds_until_its_latest_reading():
    assert '"03/04/2027" may say when' in decision("Renew 03/04/2027").reason
    assert decision("Renew 03/04/2027", datetime(2027, 4, 3, tzinfo=UTC)).verdict == "held"
    assert decision("Renew 03/04/2027", datetime(2027, 4, 4, tzinfo=UTC)).action == "enqueue"


@pytest.mark.parametrize(
    "words",
    [
        *("a #manual/phone", "a\n  #manual", "a\n\n  - ask first #Manual/x", "a\nb #manual"),
        *("a (#manual)", "打电话#manual", "a #[[manual]]", "Call tomorrow #manual"),
        *("a\n  tags:: manual", "a\n  tags:: home, [[Manual]]"),
    ],
)
def test_the_manual_tag_counts_wherever_it_is(words):
    assert decision(words).reason == "tagged #manual"


def test_folding_or_timing_a_block_in_logseq_is_no_edit_and_holds_nothing():
    plain = "a 🔁 every day 📅 2027-01-04\n  a note"
    clock = "CLOCK: [2027-01-01 Fri 10:00:00]--[2027-01-01 Fri 10:05:00] =>  00:05:00"
    timed = f"{plain}\n  collapsed:: true\n  :LOGBOOK:\n  {clock}\n  :END:"
    assert task(timed).fingerprint == task(plain).fingerprint
    assert decision(timed).action == "enqueue"
    ticked = Checklist(f"- [ ] {timed}\n", UTC).with_notes({0: Note("succeeded", "j", True, NOW)})
    assert ticked.startswith("- [ ] a 🔁 every day 📅 2027-01-05\n  a note\n- [x] ")
    assert clock in ticked


def test_markdown_is_not_parsed_again_after_a_tick():
    ticked = Checklist("- [ ] a\n> 1. [ ] b\n", UTC).with_notes({1: Note("succeeded", "j", True)})
    parses = roles_of.cache_info().misses
    assert [each.closed for each in tasks_in(ticked)] == [None, "finished"]
    assert roles_of.cache_info().misses == parses


@pytest.mark.parametrize("mark", ["[priority:: high]", "[#A]", "⏫"])
def test_priorities(mark):
    assert (task(f"{mark} a").title, task(f"{mark} a").priority) == ("a", 5)


@pytest.mark.parametrize(
    "example",
    [
        "Like this:\n\n    - [ ] a\n",
        "---\nsteps:\n- [ ] a\n---",
        "<details>\n- [ ] a\n</details>\n",
        "<pre>\n\n- [ ] a\n\n</pre>",
        "> ```\n> - [ ] a\n> ```",
        "- item\n\n      - [ ] a",
        "- item\n  ```\n  never closed",
        "A remark %%\n- [ ] a\n%%",
    ],
)
def test_an_example_is_no_task(example):
    assert [(t.title, t.problem) for t in tasks_in(f"{example}\n- [ ] real\n")] == [("real", None)]


@pytest.mark.parametrize("opening", ["```", "~~~md\ncode", "<!--", "%%", "<pre>", "Like this:"])
def test_a_box_that_may_be_an_example_is_held(opening):
    before, after = tasks_in(f"- [ ] a\n\n{opening}\n    - [ ] b\n")
    assert before.problem is None and "may be an example" in after.problem


def test_deep_nesting_hides_nothing():
    tasks = tasks_in("".join(f"{'  ' * depth}- [ ] a\n" for depth in range(60)))
    assert len(tasks) == 60 and not tasks[40].problem and "too deeply" in tasks[-1].problem


def test_a_task_in_a_callout_has_its_notes_and_is_ticked_inside_it():
    text = "> [!todo]\n> - [ ] a\n>   note\n>\n>   more\n>> - [ ] b\n\n  outside\n"
    assert [t.text for t in tasks_in(text)] == ["a\n\nnote\n\nmore", "b"]
    ticked = Checklist(text, UTC).with_notes({0: Note("succeeded", "j1", tick=True)})
    assert ticked == text.replace(
        "[ ] a\n>   note", "[x] a\n>   note\n>   > lowtide: succeeded (job j1)"
    )
    assert [t.noted_job for t in tasks_in(ticked)] == ["j1", None]


def test_a_checklist_that_a_task_quotes_is_part_of_its_text():
    assert [t.text for t in tasks_in("- [ ] Answer\n  > - [ ] pay\n")] == ["Answer\n\n> - [ ] pay"]


def test_a_wrapped_line_stays_with_its_task_and_above_the_note():
    noted = Checklist("- [ ] a\nb\n\nc\n", UTC).with_notes({0: Note("failed", "j1", tick=False)})
    assert noted == "- [ ] a\nb\n  > lowtide: failed (job j1)\n\nc\n"
    assert tasks_in(noted)[0].text == "a\n\nb"


def test_a_boards_archive_does_not_run():
    lanes = "## Doing\n\n- [ ] a\n\n***\n\n## Archive\n\n- [ ] b\n\n"
    lanes += "%% kanban:settings\n```\n{}\n```\n%%"
    board = f"---\n\nkanban-plugin: board\n\n---\n\n{lanes}"
    assert [t.closed for t in tasks_in(board)] == [None, "archived"]
    assert [t.closed for t in tasks_in(lanes)] == [None, None]


PIECES = [
    *(
        " ",
        "a",
        "📅",
        "⏰",
        "🔁",
        "⛔",
        "🆔",
        "@",
        "{",
        "}",
        "<",
        ">",
        "(",
        ")",
        "[",
        "]",
        "`",
        "::",
        "\n  ",
    ),
    *("2026-12-01", " 09:30", "every day", "due", "repeat", "Tue", "⏫", "^abcdef", "99:99", "id"),
]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_no_tick_leaves_a_line_that_runs_at_once(words):
    checklist = Checklist(f"- [ ] a 🔁 every day 📅 2026-12-01 {words}\n", UTC)
    ticked = checklist.with_notes({0: Note("succeeded", "j1", tick=True, at=NOW)})
    assert all(decide(t, None, NOW, RUN).action == "leave" for t in tasks_in(ticked))


@pytest.mark.parametrize(
    ("words", "verdict"),
    [
        ("Fix the crash when the report runs on Friday", "waiting"),
        ("Make the backup job run every day", "waiting"),
        ("Fix the date picker in January", "waiting"),
        ("The export fails at midnight", "waiting"),
        ("Totals are wrong on Mondays", "waiting"),
        ("Handle February 29", "waiting"),
        ("修复周五报表崩溃", "waiting"),
        ("Fix it on Friday", "held"),
        ("Fix the crash tomorrow", "held"),
        ("Fix the crash next Friday", "held"),
        ("Fix the crash by Friday", "held"),
        ("Fix the crash, on Friday", "held"),
        ("Fix the crash and deploy on Friday", "held"),
        ("Make a backup every day", "held"),
        ("Mail the list of crashes on Friday", "held"),
        ("周五修复报表", "held"),
    ],
)
def test_a_programs_days_are_not_the_tasks(words, verdict):
    assert decision(words).verdict == verdict
