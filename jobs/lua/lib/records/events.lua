-- The stream from which receipts are delivered.
-- include jobs/relatives/batches
-- include jobs/records/record

local events = {}
do
  local KEPT_MS = 7 * 86400000
  -- An event outlives its job's record, so it carries all that a receipt says.
  local FIELDS_OF = {
    started = { "origin", "description", "lt_attempts", "lt_origin" },
    replied = { "lt_attempts", "lt_origin", "lt_reply" },
    ended = {
      "origin",
      "description",
      "lt_attempts",
      "lt_origin",
      "lt_state",
      "lt_handler",
      "batch",
      "lt_summary",
      "lt_error",
      "lt_started",
      "lt_ended",
      "lt_spent",
      "lt_estimated",
      "lt_basis",
      "lt_used_tokens",
      "lt_calls",
      "lt_replayed",
      "lt_replay_saved",
      "lt_parks",
      "lt_needs_person",
      "lt_corrects",
      "lt_resolved",
      "lt_resolved_by",
      "lt_details",
      "lt_place",
      "lt_given_key",
      "lt_metadata",
      "lt_traceparent",
    },
  }

  local fields = { "kind", "", "at", "", "id", "" } -- One list serves every event.
  at_start(function() events.last_id = nil end)

  function events.publish(kind, job)
    local names, count = FIELDS_OF[kind], 6
    fields[2], fields[4], fields[6] = kind, DIGITS[now_ms], job.id
    for i = 1, #names do
      local name = names[i]
      local value = job[name]
      if value then
        count = count + 2
        fields[count - 1], fields[count] = name, record.IS_NUMBER[name] and DIGITS[value] or value
      end
    end
    if job.batch and batches.notifies_once(job) then
      count = count + 2
      fields[count - 1], fields[count] = "is_tallied", "1"
    end
    events.last_id = call("XADD", KEY.EVENTS, "*", unpack(fields, 1, count))
  end

  -- Drops events after seven days, or sooner if they are many and every cursor has passed them.
  function events.trim(most_kept)
    local real_now_ms = call("TIME")[1] * 1000 -- stream ids never follow a test's clock
    local expired_ms = digits(real_now_ms - KEPT_MS)
    if call("XRANGE", KEY.EVENTS, "-", expired_ms, "COUNT", 1)[1] then
      call("XTRIM", KEY.EVENTS, "MINID", "~", expired_ms, "LIMIT", 5000)
    end
    local excess = call("XLEN", KEY.EVENTS) - most_kept
    if excess < 100 then return end
    local slowest_ms = real_now_ms + 1000
    for _, position in ipairs(call("HVALS", KEY.CURSORS)) do
      slowest_ms = math.min(slowest_ms, tonumber(position:match("^%d+")) or 0)
    end
    call("XTRIM", KEY.EVENTS, "MINID", "~", digits(slowest_ms), "LIMIT", math.min(excess, 5000))
  end
end
