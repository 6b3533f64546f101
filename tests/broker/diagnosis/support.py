async def findings(api, path="diagnosis", **options):
    """The findings, each checked to be made of sentences."""
    answer = await api.get(path, **options)
    for finding in answer["findings"]:
        for text in (finding["what"], finding["why"], finding["advice"]):
            assert text[0].isupper() and text.endswith("."), finding
    assert (answer["status"] == "ok") == (not answer["findings"])
    return answer["findings"]


async def kinds(api, path="diagnosis", **options):
    return [finding["kind"] for finding in await findings(api, path, **options)]


async def the_finding(api, kind, path="diagnosis"):
    found = await findings(api, path)
    matching = [finding for finding in found if finding["kind"] == kind]
    assert len(matching) == 1, found
    return matching[0]
