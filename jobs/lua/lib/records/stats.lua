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
  local key_of = cached(function(provider) return KEY.STATS .. provider end)
  function stats.key(provider) return key_of[provider] end

  function stats.count(provider, name) counts.add(key_of[provider], name, 1) end

  -- A histogram's fields: one for each bucket, and its sum.
  local fields_of = cached(function(name)
    local fields = { sum = name .. ":sum_ms" }
    for i, bound in ipairs(stats.BOUNDS_S) do
      fields[i] = name .. ":" .. bound
    end
    fields[#fields + 1] = name .. ":+Inf"
    return fields
  end)

  function stats.time(provider, name, duration_ms)
    local key, fields, bounds, bucket = key_of[provider], fields_of[name], stats.BOUNDS_S, 1
    while bounds[bucket] and duration_ms > bounds[bucket] * 1000 do
      bucket = bucket + 1
    end
    counts.add(key, fields[bucket], 1)
    if duration_ms >= 1 then counts.add(key, fields.sum, duration_ms - duration_ms % 1) end
  end
end
