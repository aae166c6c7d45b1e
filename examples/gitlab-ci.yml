# Copy this job into .gitlab-ci.yml, and set the CI/CD variable TORCHDOCTOR_SOURCE to git+URL of torchdoctor.
torchdoctor:
  image: python:3.12
  script:
    - pip install -r requirements.txt "${TORCHDOCTOR_SOURCE:?}"
    - >-
      torchdoctor check
      --report gitlab=torchdoctor-quality.json
      --report junit=torchdoctor-junit.xml
      --report html=torchdoctor.html
  artifacts:
    when: always
    expose_as: torchdoctor report
    paths: [torchdoctor.html]
    reports:
      codequality: torchdoctor-quality.json
      junit: torchdoctor-junit.xml
