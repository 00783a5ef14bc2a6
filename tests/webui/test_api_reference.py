"""The API's reference page at /docs."""

from playwright.sync_api import expect


def test_the_page_needs_no_other_host(browser, empty_server):
    page, urls = browser.new_page(), []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(f"{empty_server.url}/docs")
    page.get_by_text("Check a constraint, and judge texts by it").click()
    expect(page.locator(".opblock-body")).to_contain_text("[0-9]{4}", timeout=30_000)
    page.close()
    assert [url for url in urls if not url.startswith(empty_server.url)] == []
