format:
  html:
    minimal: true
    css: notebook.css
    toc: true
    include-before-body:
      - text: <p><a href="../index.html">← Back to the article</a></p>
