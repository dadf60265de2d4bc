"""Writes dashboards/lowtide.json: `python grafana/build.py`.

Every exporter of a fleet reports the same numbers, so each query takes their `max`.
"""

from pathlib import Path
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.builders import statetimeline as timeline
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as parts

FILE = Path(__file__).parent / "dashboards" / "lowtide.json"

SOURCE = kinds.DataSourceRef("prometheus", "${datasource}")
PROVIDER = 'provider=~"$provider"'
SCOPE = 'scope="provider", name=~"$provider"'
RUNNABLE = "no_worker|host|concurrency|tokens|rate|behind"

Queries = dict[str, str]  # by legend


def fleet(selector: str) -> str:
    return f"max without (instance) (lowtide_{selector})"


def per_second(selector: str) -> str:
    return f"max without (instance) (rate(lowtide_{selector}[$__rate_interval]))"


def backlog(*matchers: str) -> str:
    return fleet(f"backlog_jobs{{{', '.join([PROVIDER, *matchers])}}}")


def percentiles(histogram: str) -> Queries:
    buckets = f"sum by (provider, le) ({per_second(f'{histogram}_bucket{{{PROVIDER}}}')})"
    return {
        "{{provider}} median": f"histogram_quantile(0.5, {buckets})",
        "{{provider}} 95th": f"histogram_quantile(0.95, {buckets})",
    }


def steps(base: str, **from_value: float) -> dashboard.ThresholdsConfig:
    above = [parts.Threshold(value, color) for color, value in from_value.items()]
    return (
        dashboard.ThresholdsConfig()
        .mode(parts.ThresholdsMode.ABSOLUTE)
        .steps([parts.Threshold(color=base), *above])
    )


def words(off: str, on: str) -> list[parts.ValueMap]:
    return [parts.ValueMap({"0": parts.ValueMappingResult(off), "1": parts.ValueMappingResult(on)})]


def ask(panel, title: str, queries: Queries, span: int, *, now: bool = False):
    for place, (legend, query) in enumerate(queries.items()):
        target = (
            prometheus.Dataquery().ref_id(ascii_uppercase[place]).expr(query).legend_format(legend)
        )
        panel.with_target(target.instant() if now else target.range())
    return panel.title(title).datasource(SOURCE).span(span)


def number(title: str, query: str, colors: dashboard.ThresholdsConfig) -> stat.Panel:
    return (
        ask(stat.Panel(), title, {title: query}, 3, now=True)
        .height(4)
        .thresholds(colors)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    )


def chart(title: str, queries: Queries, unit: str = "short") -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM)
    panel = ask(timeseries.Panel(), title, queries, 8)
    return panel.height(8).unit(unit).min(0).fill_opacity(12).legend(legend)


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    return panel.stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL)).fill_opacity(60)


def needs_a_person() -> list:
    is_well, calm = steps("red", green=1), steps("blue")
    return [
        number("Redis", "max(lowtide_redis_up)", is_well).mappings(words("down", "up")),
        number("Policy", "min(lowtide_policy_ok)", is_well).mappings(words("failing", "ok")),
        number("Jobs to decide", "max(lowtide_needs_person_jobs)", steps("green", red=1)),
        number("Pauses", f"sum({fleet('paused')})", steps("green", orange=1)),
        number(
            "Oldest runnable",
            f"max(lowtide_runnable_age_seconds{{{PROVIDER}}})",
            steps("green", orange=900, red=3600),
        ).unit("s"),
        number("Running", f"sum({fleet(f'running_jobs{{{PROVIDER}}}')})", calm),
        number("Could run", f"""sum({backlog(f'reason=~"{RUNNABLE}"')})""", calm),
        number("Held on purpose", f"""sum({backlog(f'reason!~"{RUNNABLE}"')})""", calm),
    ]


def what_waits() -> list:
    gates = {
        "everything paused": fleet('paused{scope="global"}'),
        "{{name}} paused": fleet(f"paused{{{SCOPE}}}"),
        "{{provider}} peak": fleet(f"peak{{{PROVIDER}}}"),
        "{{name}} hold": fleet(f"held{{{SCOPE}}}"),
        "{{name}} outage": fleet(f"outage{{{SCOPE}}}"),
        "{{name}} needs a person": fleet(f"hold_needs_person{{{SCOPE}}}"),
        "{{provider}} breaker": fleet(f"breaker_open{{{PROVIDER}}}"),
    }
    return [
        stacked(chart("Backlog by reason", {"{{reason}}": f"sum by (reason) ({backlog()})"})),
        ask(timeline.Panel(), "What is shut", gates, 8)
        .height(8)
        .mappings(words("open", "shut"))
        .thresholds(steps("green", orange=1))
        .color_scheme(dashboard.FieldColor().mode(parts.FieldColorModeId.THRESHOLDS)),
        chart(
            "Oldest job that could run",
            {"{{provider}}": fleet(f"runnable_age_seconds{{{PROVIDER}}}")},
            "s",
        ),
    ]


def what_runs() -> list:
    under_way = {
        "{{provider}} running": fleet(f"running_jobs{{{PROVIDER}}}"),
        "{{provider}} tracking": fleet(f"tracking_jobs{{{PROVIDER}}}"),
        "deadline at risk": fleet("at_risk_jobs"),
    }
    launches = f"60 * {per_second(f'launches_total{{{PROVIDER}}}')}"
    outcomes = f"60 * sum by (outcome) ({per_second(f'outcomes_total{{{PROVIDER}}}')})"
    return [
        chart("Under way", under_way),
        chart("Launches a minute", {"{{provider}}": launches}),
        stacked(chart("Outcomes a minute", {"{{outcome}}": outcomes})),
        chart(
            "Workers and slots", {"workers": fleet("workers"), "{{state}} slots": fleet("slots")}
        ),
        chart(
            "Slots by provider", {"{{provider}} {{state}}": fleet(f"provider_slots{{{PROVIDER}}}")}
        ),
        chart("Time waited", percentiles("wait_duration_seconds"), "s"),
        chart("Time run", percentiles("run_duration_seconds"), "s"),
    ]


def what_it_costs() -> list:
    def spending(period: str) -> Queries:
        return {
            f"{{{{name}}}} {amount}": fleet(f'{amount}{{{SCOPE}, period="{period}"}}')
            for amount in ("spent", "reserved", "budget")
        }

    used = f"({fleet('spent')} + {fleet('reserved')}) / {fleet('budget > 0')}"

    def an_hour(*counters: str) -> str:
        """The first of them, less the others."""
        rates = (per_second(f"{name}_total{{{PROVIDER}}}") for name in counters)
        return f"3600 * ({' - '.join(rates)})"

    cost = {
        "{{provider}}": an_hour("cost", "refunded"),
        "{{provider}} by estimate": an_hour("estimated_cost", "estimated_refunded"),
    }
    calls = {
        f"{{{{provider}}}} {name}": f"60 * {per_second(f'{name}_total{{{PROVIDER}}}')}"
        for name in ("calls", "tokens")
    }
    tokens_apart = [parts.DynamicConfigValue("custom.axisPlacement", "right")]
    return [
        chart("Today", spending("daily")),
        chart("This month", spending("monthly")),
        chart("Share of each budget used", {"{{scope}} {{name}} {{period}}": used}, "percentunit"),
        chart("Cost an hour", cost),
        stacked(chart("Cost an hour by tier", {"{{provider}} {{tier}}": an_hour("tier_cost")})),
        chart("Saved an hour by waiting", {"{{provider}}": an_hour("saved")}),
        chart("Calls and tokens a minute", calls).override_by_query("B", tokens_apart),
    ]


def in_and_out() -> list:
    age = f"time() - {fleet('source_last_success_timestamp_seconds > 0')}"
    funnel = {
        "received": f"60 * sum({per_second('triage_received_total')})",
        "{{verdict}}": f"60 * sum by (verdict) ({per_second('triage_verdicts_total')})",
    }
    return [
        chart("Since a source was read", {"{{source}}": age}, "s"),
        chart("Messages a minute, by verdict", funnel),
        chart("Undelivered receipts", {"{{channel}}": fleet("undelivered_receipts")}),
        chart("Oldest undelivered receipt", {"{{channel}}": fleet("undelivered_age_seconds")}, "s"),
        chart("Messages that wait", {"{{channel}}": fleet("triage_waiting_messages")}),
    ]


def build() -> str:
    provider = (
        dashboard.QueryVariable("provider")
        .label("Provider")
        .datasource(SOURCE)
        .query("label_values(lowtide_backlog_jobs, provider)")
        .refresh(parts.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".+")
        .current(parts.VariableOption(True, "All", "$__all"))
    )
    board = (
        dashboard.Dashboard("lowtide")
        .uid("lowtide")
        .time("now-24h", "now")
        .refresh("30s")
        .tooltip(parts.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data").type("prometheus"))
        .with_variable(provider)
    )
    for question, panels in {
        "Does anything need a person?": needs_a_person(),
        "What waits, and why?": what_waits(),
        "What runs?": what_runs(),
        "What does it cost?": what_it_costs(),
        "Do tasks come in, and receipts go out?": in_and_out(),
    }.items():
        board.with_row(dashboard.Row(question))
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    for panel_id, panel in enumerate(built.panels, 1):
        panel.id_val = panel_id
    return JSONEncoder(indent=2).encode(built) + "\n"


if __name__ == "__main__":
    FILE.write_text(build(), encoding="utf-8")
