import work

from lowtide import Client

if __name__ == "__main__":
    jobs = ({"args": [argument]} for argument in work.arguments())
    Client().submit_many(jobs, target=work.noop, provider="paid", tenant="acme", tokens=100)
