"""The scorer that needs no training: weighted signs for and against."""

import re
from dataclasses import dataclass

from lowtide.dispatcher.router.triage.phrases import PhraseList, fold, joined, tokens_of
from lowtide.dispatcher.router.triage.score import DEFAULT_THRESHOLD, Score, from_log_odds
from lowtide.dispatcher.router.triage.settings import RuleSettings

_DEFAULTS = {
    "trouble": (
        1.6,
        """
        bug, error, errors, exception, crash, crashes, crashed, crashing, fail, fails, failed,
        failing, failure, broken, broke, breaks, regression, freeze, freezes, frozen, hang,
        hangs, stuck, spinning, timeout, timed out, times out, leak, panic, segfault, outage,
        is down, went down, not working, doesn't work, does not work, don't work,
        stopped working, won't, can't, cannot, unable to, not loading, doesn't load,
        doesn't open, not responding, no longer, blank, wrong, incorrect, unexpected,
        disappeared, corrupted, very slow, too slow,
        报错, 出错, 错误, 异常, 崩溃, 崩了, 闪退, 失败, 故障, 超时, 卡住, 卡死, 卡顿, 挂了, 宕机,
        白屏, 黑屏, 乱码, 转圈, 打不开, 进不去, 连不上, 登不上, 登录不了, 用不了, 不能用,
        加载不出, 没反应, 无响应, 无法, 不生效, 不显示, 收不到, 丢失, 泄漏, 很慢, 太慢
        """,
    ),
    "technical": (
        0.5,
        """
        api, http, server, database, sql, query, request, endpoint, login, token, cache, config,
        deploy, build, install, upgrade, memory, cpu, null, undefined, browser, docker, webhook,
        400, 401, 403, 404, 429, 500, 502, 503, 504,
        接口, 服务器, 数据库, 请求, 登录, 缓存, 配置, 部署, 编译, 安装, 升级, 内存, 页面, 浏览器
        """,
    ),
    "detail": (
        0.7,
        """
        steps, reproduce, repro, expected, actual, traceback, stack trace, log, logs, version,
        screenshot, every time, when i, after i,
        步骤, 复现, 重现, 预期, 实际, 堆栈, 日志, 版本, 截图, 每次, 必现, 点击
        """,
    ),
    "solved": (
        -3.0,
        """
        already fixed, already solved, already resolved, fixed now, now fixed, resolved now,
        problem solved, solved it, fixed it, works now, working now, works again, never mind,
        nevermind, nvm, false alarm, figured it out,
        已解决, 已经解决, 解决了, 已修复, 已经修复, 修好了, 已恢复, 恢复了, 已经好了, 现在好了,
        可以了, 没事了, 搞定了, 误报
        """,
    ),
    "venting": (
        -1.0,
        """
        sucks, garbage, trash, useless, terrible, awful, worst, hate, wtf, ridiculous,
        so annoying,
        垃圾, 无语, 烦死, 太烂, 真烂, 服了, 什么破, 坑爹, 差评, 恶心
        """,
    ),
}
_SHAPES_OF_DETAIL = {
    "a version number": re.compile(r"\d\.\d+\.\d"),
    "a code block": re.compile("```"),
    "numbered steps": re.compile(r"\n ?2[.、)]"),
}
_NAMED_ERROR = ("error", "exception")  # as in TypeError
# "I thought it works now", "解决了吗": with one of these, a text may say that it is not solved.
_DOUBTING = "not, isn't, hasn't, still, but, thought, 还是, 还没, 仍然, 依然, 但, 又, 未, 吗, 以为"
_DOUBTS = PhraseList(_DOUBTING.split(","))
_PRIOR = -1.2  # so one sign of trouble passes, and technical talk alone does not
_READ_AT_MOST = 2000


@dataclass(frozen=True, slots=True)
class _Signal:
    name: str
    weight: float
    phrases: PhraseList
    has_defaults: bool


class Rules:
    name = "rules"
    threshold = DEFAULT_THRESHOLD

    def __init__(self, settings: RuleSettings) -> None:
        self._signals = [
            _Signal(
                name,
                _DEFAULTS[name][0] if given.weight is None else given.weight,
                PhraseList.edited(_DEFAULTS[name][1], given),
                given.defaults,
            )
            for name, given in settings
        ]

    def score(self, text: str, credibility: float = 0) -> Score:
        folded = fold(text[:_READ_AT_MOST])
        tokens = tokens_of(folded)
        parts = [(credibility, "the source's credibility")] if credibility else []
        for signal in self._signals:
            if signs := _signs(signal, folded, tokens):
                # Each further sign adds half of what the last did, so no list can swamp the rest.
                weight = signal.weight * (2 - 0.5 ** (len(signs) - 1))
                parts.append((weight, f"{signal.name}: {', '.join(signs[:5])}"))
        parts.sort(key=lambda part: -abs(part[0]))
        return Score(
            from_log_odds(_PRIOR + sum(weight for weight, _ in parts)),
            [f"{weight:+.1f} {what}" for weight, what in parts],
        )


def _signs(signal: _Signal, folded: str, tokens: list[str]) -> list[str]:
    found, end = dict[tuple[str, ...], None](), 0
    for at, phrase in sorted(signal.phrases.find(tokens)):
        if at >= end:  # "已经解决了" is one sign, not two
            found[tuple(phrase)], end = None, at + len(phrase)
    signs = list(map(joined, found))
    if signal.name == "solved" and signs and ("?" in folded or any(_DOUBTS.find(tokens))):
        return []
    if signal.name == "detail" and signal.has_defaults:
        signs += [name for name, shape in _SHAPES_OF_DETAIL.items() if shape.search(folded)]
    if signal.name == "trouble" and signal.has_defaults and not signs:
        signs += [t for t in tokens if t.endswith(_NAMED_ERROR) and t not in _NAMED_ERROR][:1]
    return signs
