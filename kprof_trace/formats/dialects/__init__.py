"""The dialects of Chrome JSON that fit in one module. `chrome.reader.DIALECTS` lists them."""
