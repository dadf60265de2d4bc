#!lua
-- Admit paid calls: for each, reserve the most that it can cost, or take nothing.
--
-- Request  revision of the policy that priced them; fail_open; calls, as calls.admit takes them,
--          each with its `line`, in which none overtakes another, and is_repeat
-- Reply    now_ms and answers, with false for a call behind one that waits; or a newer document,
--          in which case nothing is admitted
-- replica required
-- include jobs/money/calls

return reply(function()
  if policy.revision and policy.revision ~= request.revision then
    return { document = call("HGET", KEY.POLICY, "document"), revision = policy.revision }
  end

  local answers, is_waiting = {}, {}
  for i, paid in ipairs(request.calls) do
    local line = paid.line
    -- Its admission may have been lost on the way, and then it was never made.
    if paid.is_repeat then calls.correct(paid.id, {}) end
    paid.line, paid.is_repeat = nil, nil
    answers[i] = not is_waiting[line] and calls.admit(paid)
    local blockers = answers[i] and answers[i].blockers
    for _, blocker in ipairs(blockers or {}) do
      if blocker.code == "paused" then pause.describe(blocker) end
    end
    if blockers then is_waiting[line] = true end
  end
  return { answers = answers, now_ms = now_ms }
end)
