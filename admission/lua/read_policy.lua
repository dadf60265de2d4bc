#!lua flags=no-writes
-- Read the policy as it was applied.
-- Reply  revision and document, or the problem; the time
-- include admission/policy

return reply(function()
  local document = not policy.problem and call("HGET", KEY.POLICY, "document")
  return {
    problem = policy.problem,
    revision = policy.revision,
    document = document or nil,
    extend_at_ms = policy.global.extend_at_ms,
    now_ms = now_ms,
  }
end)
