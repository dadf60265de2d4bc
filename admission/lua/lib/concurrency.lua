-- Rule: a provider, account or tenant has at most so many jobs running or tracked.
-- A lock, such as a fixed workspace, is a scope whose cap is one.
-- The cap of a handler's review lock is the room that its unreviewed branches have left.
-- include store/absence
-- include store/counts
-- include admission/policy

local concurrency = {}
do
  function concurrency.active(scope) return counts.get(KEY.ACTIVE, scope) end

  function concurrency.review_lock(handler) return "lock:review:" .. handler end

  function concurrency.reviewed_handler(scope) return scope:match("^lock:review:(.*)") end

  -- A review lock has none, since a job that ends may leave a branch before the next is claimed.
  local fixed_limits = per_run(function(scope)
    if not scope:find("^lock:") then return policy.limits[scope].concurrency or math.huge end
    return not concurrency.reviewed_handler(scope) and 1
  end)

  -- Nil without one.
  function concurrency.limit(scope)
    local limit = fixed_limits[scope]
    if limit then return limit < math.huge and limit or nil end
    local handler = concurrency.reviewed_handler(scope)
    local most = (policy.entry("handler:" .. handler) or {}).max_unreviewed
    return most and most - call("SCARD", KEY.UNREVIEWED .. handler)
  end

  function concurrency.is_full(scope)
    local limit = concurrency.limit(scope)
    local active = limit and counts.get(KEY.ACTIVE, scope)
    return limit and active >= limit and active - concurrency.batched(scope) >= limit
  end

  -- Of those under way, the ones that wait in provider batches. They take no slot.
  function concurrency.batched(scope) return counts.get(KEY.ACTIVE, "batched:" .. scope) end

  function concurrency.count_batched(who, change)
    for _, scope in ipairs({ who.provider_scope, who.account_scope, who.tenant_scope }) do
      counts.add(KEY.ACTIVE, "batched:" .. scope, change)
    end
  end

  function concurrency.check(blockers, scope)
    if not concurrency.is_full(scope) then return end
    local handler, limit = concurrency.reviewed_handler(scope), concurrency.limit(scope)
    blockers[#blockers + 1] = handler
        and {
          code = "review",
          scope = scope,
          unreviewed = call("SCARD", KEY.UNREVIEWED .. handler),
          running = concurrency.active(scope),
          branch = call("SRANDMEMBER", KEY.UNREVIEWED .. handler) or nil,
          needs_person = limit <= 0,
        }
      or { code = "concurrency", scope = scope, limit = limit, is_brief = true }
  end

  function concurrency.take(scope) counts.add(KEY.ACTIVE, scope, 1) end

  local exists = per_run(look_for)

  -- With nobody to wake, the limit need not be read.
  function concurrency.release(scope)
    if exists[KEY.IDLE] and concurrency.is_full(scope) then wake_workers() end
    counts.add(KEY.ACTIVE, scope, -1)
  end
end
