-- Rule: a provider, account or tenant has at most so many jobs running or tracked.
-- A lock, such as a fixed workspace, is a scope whose cap is one.
-- include admission/counts
-- include admission/policy

local concurrency = {}

function concurrency.active(scope)
  return counts.get("lowtide:active", scope)
end

function concurrency.check(blockers, scope)
  local limit = scope:find("^lock:") and 1 or policy.limits(scope).concurrency
  if limit and concurrency.active(scope) >= limit then
    blockers[#blockers + 1] = { code = "concurrency", scope = scope, limit = limit }
  end
end

function concurrency.take(scope)
  counts.add("lowtide:active", scope, 1)
end

function concurrency.release(scope)
  local was_full = {}
  concurrency.check(was_full, scope)
  if was_full[1] then wake_workers() end
  counts.add("lowtide:active", scope, -1)
end
