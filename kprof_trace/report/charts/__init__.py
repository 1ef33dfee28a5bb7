"""The report's charts, as the data and layout that plotly.js takes. The page adds the colours of its theme."""
