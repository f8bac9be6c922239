from jaxgen.cli import main

raise SystemExit(main())
