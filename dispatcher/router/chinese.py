"""lowtide's own terms in Chinese, for the answers to commands that were written in it."""

from collections.abc import Mapping
from datetime import datetime

from lowtide.admission.scope import Scope

STATES = {
    "waiting": "等待中",
    "running": "运行中",
    "tracking": "远程运行中",
    "succeeded": "已成功",
    "failed": "已失败",
    "canceled": "已取消",
    "expired": "已过期",
    "unknown": "结果不明",
}
REASONS = {
    "paused": "已被暂停",
    "no_policy": "服务尚未配置",
    "delayed": "还没到时间",
    "dependency": "它在等待其他任务",
    "host": "所需的主机不在线，或无法启动任务",
    "hold": "服务商暂不接收任务",
    "breaker": "服务商的任务失败过多",
    "budget": "预算不足",
    "peak": "等待低价时段",
    "provider_batch": "等待服务商的批量处理结果",
    "review": "之前的改动还在等待审阅",
    "no_worker": "没有可用的工作进程",
    "concurrency": "并发已满",
    "tokens": "已达 token 上限",
    "rate": "已达速率上限",
    "behind": "前面还有任务",
}


def counted(by_state: Mapping[str, int]) -> str:
    names = STATES | {"asked": "已提问"}
    counts = (f"{name} {by_state[s]:,} 个" for s, name in names.items() if by_state.get(s))
    return "，".join(counts) or "无"


def label(scope: Scope) -> str:
    return "全部任务" if scope.kind == "global" else f"「{scope.name}」"


def when(moment: datetime) -> str:
    """In this host's zone."""
    local = moment.astimezone()
    return f"{local.month}月{local.day}日 {local:%H:%M}"
