#!lua flags=no-writes
-- Read the limits that are in force for a tenant.
-- Request  name
-- include admission/policy

return reply(function() return policy.limits["tenant:" .. request.name] end)
