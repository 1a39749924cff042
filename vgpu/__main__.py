from vgpu.cli import main

raise SystemExit(main())
