-- Fleet-wide totals for the metrics, kept in Redis so that they survive every restart.
-- include store/counts

local stats = {
  -- Upper bounds of the histograms' buckets, in seconds.
  BOUNDS_S = {
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    120,
    300,
    600,
    900,
    1800,
    3600,
    14400,
    43200,
    86400,
  },
}
do
  stats.label = once(tostring)

  stats.key = once(function(provider) return KEY.STATS .. provider end)

  function stats.count(provider, name) counts.add(stats.key(provider), name, 1) end

  function stats.time(provider, name, duration_ms)
    local bucket, bounds = "+Inf", stats.BOUNDS_S
    for i = 1, #bounds do
      if duration_ms <= bounds[i] * 1000 then
        bucket = stats.label(bounds[i])
        break
      end
    end
    local key = stats.key(provider)
    counts.add(key, name .. ":" .. bucket, 1)
    counts.add(key, name .. ":sum_ms", math.max(0, math.floor(duration_ms)))
  end
end
