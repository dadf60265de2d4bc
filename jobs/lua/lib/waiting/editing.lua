-- A person's changes to a waiting job. It keeps its place in line.
-- include jobs/waiting/waiting

local editing = {}
do
  local function set_max_cost(job, max_cost)
    local scope = "family:" .. job.id
    record.set(job, { lt_max_cost = max_cost })
    if not shares.exists(scope) then return end
    shares.set_limit(scope, max_cost)
    waiting.reconsider(scope)
  end

  function editing.allows(job, wanted)
    if job.state ~= "waiting" or job.lane.is_stock or job.lt_damaged then return false end
    if not wanted.to then return true end
    local handler = policy.entry("handler:" .. wanted.to) or {}
    if not ((handler.provider or handler.members) and job.lt_handler) then return false end
    return pools.may_take_over(following.to_handler(job, wanted.to).lt_handler, job)
  end

  -- `wanted` may have priority, allow_peak, max_cost, and `to` with that handler's timeout_s.
  function editing.apply(job, wanted)
    local changes = wanted.to and following.to_handler(job, wanted.to) or {}
    local lane = record.lane(changes.origin or job.lane.name)
    local allow_peak = wanted.allow_peak or (wanted.allow_peak == nil and lane.allow_peak)
    local parts = { lane.provider, lane.account, lane.tenant, wanted.priority or lane.priority }
    changes.origin = table.concat(parts, ".") .. (allow_peak and ".peak" or "")
    if not job.lt_timeout then changes.timeout = wanted.timeout_s end
    if wanted.allow_peak ~= nil then changes.lt_peak_from = false end
    if wanted.max_cost then set_max_cost(job, wanted.max_cost) end
    waiting.move(job, changes)
  end
end
